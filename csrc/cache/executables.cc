#include "cache/executables.h"

#include <c10/util/ScopeExit.h>
#include <c10/util/env.h>

#include <chrono>
#include <fstream>
#include <mutex>
#include <semaphore>
#include <thread>

#include "base/lru.h"
#include "base/metrics.h"
#include "base/settings.h"
#include "cache/disk.h"
#include "cache/wait_notice.h"
#include "pjrt/client.h"
#include "pjrt/options.h"

namespace torch_tpu::cache {
namespace {

namespace fs = std::filesystem;

constexpr size_t kExecutablesInMemory = 1024;
constexpr size_t kExecutablesToKeep = 8;
constexpr int64_t kBytesOnDisk = int64_t{2} << 30;

// An executable is in steady use if it was among this many latest lookups.
constexpr int64_t kRecentLookups = 4096;

struct Loaded {
  ExecutableRef executable;
  int64_t last_lookup = 0;
};

struct Memory {
  std::mutex mutex;
  Lru<Loaded> executables{kExecutablesInMemory};
  Lru<bool> released{4 * kExecutablesInMemory};
  int64_t lookups = 0;
  std::unordered_map<Hash, Pending, Hash::Bucket> compiling;
  // Limits the compilations that nobody waits for yet. Each can take gigabytes of the host's
  // memory.
  std::counting_semaphore<> spare_threads{std::clamp(std::thread::hardware_concurrency(), 1U, 8U)};
  size_t unchecked_bytes = 0;
  std::optional<fs::path> programs_directory = settings().dump_directory;
};

Memory& memory() {
  static auto& instance = *new Memory;
  return instance;
}

DiskCache* disk() {
  const auto& root = settings().cache_directory;
  static DiskCache* instance =
      root ? new DiskCache(*root / "executables", kBytesOnDisk, settings().trusts_cache) : nullptr;
  return instance;
}

std::string HostProcessor() {
  std::ifstream file("/proc/cpuinfo");
  std::string description;
  for (std::string line; std::getline(file, line) && !line.empty();) {
    if (line.starts_with("model") || line.starts_with("flags")) description += line;
  }
  return description;
}

// Hashes everything that an executable depends on, apart from its program.
Hash Toolchain() {
  const pjrt::Client& client = pjrt::client();
  Hash hash;
  hash.Add(client.platform()).Add(client.Version()).Add(pjrt::CompileOptions(client.platform()));
  hash.Add(client.Kind(client.devices().at(0))).Add(HostProcessor());
  hash.Add(client.slice_ids()).Add(client.SerializedTopology());
  // The CPU plugin reports the same version in every build.
  std::error_code ignored;
  hash.Add(fs::file_size(settings().plugin_path, ignored));
  for (const char* flags : {"XLA_FLAGS", "LIBTPU_INIT_ARGS"}) {
    hash.Add(c10::utils::get_env(flags).value_or(""));
  }
  return hash;
}

ExecutableRef LoadFromDisk(const Hash& key, const Note& why) {
  std::optional<std::string> bytes = disk() ? disk()->Load(key) : std::nullopt;
  if (!bytes) return nullptr;
  Span span("tpu::load", [&] { return why; });
  try {
    auto executable = std::make_shared<pjrt::Executable>(pjrt::client().Deserialize(*bytes));
    ++metrics().disk_cache_hits;
    return executable;
  } catch (const c10::Error&) {
    return nullptr;
  }
}

void SaveToDisk(const Hash& key, const pjrt::Executable& executable) {
  try {
    if (disk()) disk()->Store(key, executable.Serialize());
  } catch (const c10::Error&) {  // NOLINT(bugprone-empty-catch): not every plugin serializes.
  }
}

// If two threads have loaded one program, both get the first executable. Ranks within one process
// find each other only if they run the very same one.
ExecutableRef Remember(const Hash& id, const ExecutableRef& executable) {
  std::scoped_lock lock(memory().mutex);
  Loaded& loaded = memory().executables[id];
  if (!loaded.executable) loaded = {executable, memory().lookups};
  return loaded.executable;
}

ExecutableRef Compile(const std::string& stablehlo, const Dims& device_ids) {
  auto start = Clock::now();
  auto executable =
      std::make_shared<pjrt::Executable>(pjrt::client().Compile(stablehlo, device_ids));
  ++metrics().compilations;
  metrics().compile_seconds += Seconds(Clock::now() - start);
  return executable;
}

bool HasSpareMappings() {
  int64_t limit = std::numeric_limits<int64_t>::max();
  std::ifstream("/proc/sys/vm/max_map_count") >> limit;
  std::ifstream mappings("/proc/self/maps");
  return std::count(std::istreambuf_iterator<char>(mappings), {}, '\n') <= limit / 2;
}

// The CPU plugin maps three regions of memory per kernel, and crashes when Linux allows no more.
void MakeRoomFor(const std::string& stablehlo) {
  constexpr size_t kBytesPerCheck = size_t{128} << 10;
  std::scoped_lock lock(memory().mutex);
  memory().unchecked_bytes += stablehlo.size();
  if (memory().unchecked_bytes < kBytesPerCheck) return;
  memory().unchecked_bytes = 0;
  Lru<Loaded>& executables = memory().executables;
  while (executables.size() > kExecutablesToKeep && !HasSpareMappings())
    executables.Trim(executables.size() * 3 / 4);
}

void SaveProgram(const std::string& stablehlo, const Hash& text_hash) {
  std::scoped_lock lock(memory().mutex);
  if (const auto& directory = memory().programs_directory) {
    std::ofstream(*directory / (text_hash.Hex() + ".mlir")) << stablehlo;
  }
}

Hash DiskKeyOf(const Hash& id) {
  static const Hash toolchain = Toolchain();
  return Hash(toolchain).Add(id);
}

// PJRT cannot stop a compilation. So it runs on a thread of its own, which Ctrl-C can leave behind.
Pending StartCompiling(const std::string& stablehlo, const Hash& id, const Dims& device_ids,
                       bool is_ahead) {
  std::scoped_lock lock(memory().mutex);
  if (auto found = memory().compiling.find(id); found != memory().compiling.end())
    return found->second;
  std::packaged_task<ExecutableRef()> task([=] {
    if (is_ahead) memory().spare_threads.acquire();
    auto finish = c10::make_scope_exit([&] {
      if (is_ahead) memory().spare_threads.release();
      std::scoped_lock again(memory().mutex);
      memory().compiling.erase(id);
    });
    ExecutableRef executable = Compile(stablehlo, device_ids);
    SaveToDisk(DiskKeyOf(id), *executable);
    return Remember(id, executable);
  });
  Pending pending = task.get_future();
  std::thread(std::move(task)).detach();
  return memory().compiling[id] = pending;
}

size_t CountCompiling() {
  std::scoped_lock lock(memory().mutex);
  return memory().compiling.size();
}

std::string ForbiddenMessage(const Note& why) {
  const Site* site = why.site ? why.site : interpreter().find_site();
  std::string line = site ? c10::str(site->file, ":", site->line) : "a line of another thread";
  if (site && !site->inside.empty()) line += " (in " + site->inside + ")";
  return c10::str(line, " needs a new program, but torch.tpu.set_compilation_allowed(False) ",
                  "forbids compiling. The cause: ", why.detail);
}

}  // namespace

CompilationForbidden::CompilationForbidden(const Note& why) : c10::Error(ForbiddenMessage(why)) {}

ExecutableRef Find(const Hash& text_hash, std::span<const int64_t> device_ids) {
  std::scoped_lock lock(memory().mutex);
  Loaded* found = memory().executables.Find(Hash(text_hash).Add(device_ids));
  if (!found) return nullptr;
  ++metrics().cache_hits;
  found->last_lookup = ++memory().lookups;
  return found->executable;
}

ExecutableRef GetOrCompile(const std::string& stablehlo, const Hash& text_hash,
                           const Dims& device_ids, const Note& why) {
  if (ExecutableRef found = Find(text_hash, device_ids)) return found;
  SaveProgram(stablehlo, text_hash);
  MakeRoomFor(stablehlo);
  Hash id = Hash(text_hash).Add(device_ids);
  if (ExecutableRef loaded = LoadFromDisk(DiskKeyOf(id), why)) return Remember(id, loaded);
  if (!settings().allows_compilation) throw CompilationForbidden(why);
  return Await(StartCompiling(stablehlo, id, device_ids, /*is_ahead=*/false), why);
}

Pending CompileAhead(const std::string& stablehlo, const Hash& text_hash, const Dims& device_ids) {
  Hash id = Hash(text_hash).Add(device_ids);
  if (!settings().allows_compilation || (disk() && disk()->Has(DiskKeyOf(id)))) return {};
  SaveProgram(stablehlo, text_hash);
  MakeRoomFor(stablehlo);
  return StartCompiling(stablehlo, id, device_ids, /*is_ahead=*/true);
}

ExecutableRef Await(const Pending& pending, const Note& why) {
  constexpr std::chrono::milliseconds kBetweenUpdates(200);
  Span span("tpu::compile", [&] { return why; });
  WaitNotice notice;
  try {
    do {
      notice.Update(CountCompiling());
    } while (!WaitUntil(pending, Clock::now() + kBetweenUpdates));
  } catch (const Interruption&) {
    notice.Clear();
    throw;
  }
  notice.Clear();
  return pending.get();
}

bool IsCompiling() { return CountCompiling() > 0; }

bool ReleaseIdleExecutables() {
  std::scoped_lock lock(memory().mutex);
  auto is_idle = [](const Hash& id, const Loaded& loaded) {
    if (loaded.executable.use_count() > 1) return false;
    bool has_come_back = std::exchange(memory().released[id], true);
    return !has_come_back || memory().lookups - loaded.last_lookup > kRecentLookups;
  };
  return memory().executables.EraseIf(is_idle) > 0;
}

void ForgetExecutables() {
  std::scoped_lock lock(memory().mutex);
  memory().executables.Trim(0);
  memory().released.Trim(0);
}

void SaveProgramsIn(std::optional<fs::path> directory) {
  std::scoped_lock lock(memory().mutex);
  memory().programs_directory = std::move(directory);
}

}  // namespace torch_tpu::cache
