#include "execute/program_cache.h"

#include <algorithm>

#include "base/settings.h"

namespace torch_tpu::execute {
namespace {

constexpr size_t kProgramsPerPiece = 8;
// A known program is reused even if it returns up to this many bytes that nobody wants.
constexpr int64_t kSpareOutputBytes = int64_t{1} << 20;
// A compilation can take minutes to fail, so one that has failed is tried again only rarely.
constexpr int kMostRepeats = 10000;

bool Satisfies(const Program& program, const Recording& recording, const Piece& piece,
               const Demand& demand) {
  if (program.provides.checks != demand.checks) return false;
  if (program.provides.partition_key() != demand.partition_key()) return false;
  // The other ranks may not have the program with spare outputs.
  if (piece.collective) return program.provides.results == demand.results;
  int64_t spare_bytes = 0;
  for (size_t i = 0; i < demand.results.size(); ++i) {
    bool needs_sharding = demand.partition && demand.results[i];
    if (needs_sharding && program.provides.shardings[i] != demand.shardings[i]) return false;
    if (demand.results[i] == program.provides.results[i]) continue;
    const Data& result = *recording.slots[piece.results[i]];
    if (demand.results[i] || result.is_lost()) return false;
    spare_bytes += result.buffer_type().bytes();
  }
  return spare_bytes <= kSpareOutputBytes;
}

// A spare output may follow from an input that nothing has computed.
bool HasArguments(const Program& program, const Recording& recording, const Piece& piece) {
  return std::ranges::all_of(program.arguments, [&](int input) {
    return recording.slots[piece.inputs[input]]->buffer() != nullptr;
  });
}

Hash KeyOf(const Piece& piece, const Demand& demand) {
  std::hash<std::vector<bool>> hash;
  return Hash(piece.key)
      .Add(hash(demand.results))
      .Add(hash(demand.checks))
      .Add(demand.partition_key());
}

// Finding a line for every op would be slow, so only the ops that were lowered anew have one.
const Site* SiteOfNewShape(const Piece& piece) {
  for (const Node& node : piece.nodes) {
    if (node.kernel->origin->site) return node.kernel->origin->site;
  }
  return interpreter().find_site();
}

bool IsForbiddance(const std::exception_ptr& error) {
  try {
    std::rethrow_exception(error);
  } catch (const cache::CompilationForbidden&) {
    return true;
  } catch (const std::exception&) {
    return false;
  }
}

}  // namespace

Compiled ProgramCache::Find(const Recording& recording, const Piece& piece, const Demand& demand) {
  if (const auto* programs = programs_.Find(piece.key)) {
    for (const ProgramRef& program : *programs) {
      if (!Satisfies(*program, recording, piece, demand)) continue;
      if (!HasArguments(*program, recording, piece)) continue;
      if (auto executable = cache::Find(program->text_hash, DeviceIdsOf(piece)))
        return {program, executable};
    }
  }
  return {};
}

Hash ProgramCache::TextHashOf(const Recording& recording, const Piece& piece,
                              const Demand& demand) {
  Hash key = KeyOf(piece, demand);
  if (const Hash* known = text_hashes_.Find(key)) return *known;
  Hash text_hash = Assemble(recording, piece, demand).program.text_hash;
  return text_hashes_[key] = text_hash;
}

// A program with collectives has a replica on each rank's device.
std::span<const int64_t> ProgramCache::DeviceIdsOf(const Piece& piece) const {
  return piece.collective ? piece.collective->delegate->world().device_ids : device_.ids();
}

CompilationRef ProgramCache::Prepare(const Recording& recording, const Piece& piece,
                                     const Demand& demand) {
  if (Failure* known = failures_.Find(KeyOf(piece, demand)); known && known->left-- > 0) {
    std::rethrow_exception(known->error);
  }
  CompilationRef begun = FindUnfinished(recording, piece, demand);
  if (begun && (piece.collective || HasArguments(begun->assembly.program, recording, piece)))
    return begun;
  return Begin(recording, piece, demand);
}

CompilationRef ProgramCache::CompileAhead(const Recording& recording, const Piece& piece,
                                          const Demand& demand) {
  if (demand.IsEmpty() || failures_.Find(KeyOf(piece, demand))) return nullptr;
  if (const auto* programs = programs_.Find(piece.key)) {
    for (const ProgramRef& program : *programs) {
      if (Satisfies(*program, recording, piece, demand)) return nullptr;
    }
  }
  if (FindUnfinished(recording, piece, demand)) return nullptr;
  CompilationRef compilation = Begin(recording, piece, demand);
  if (!compilation->is_done()) {
    const auto& [program, stablehlo] = compilation->assembly;
    compilation->ahead = cache::CompileAhead(stablehlo, program.text_hash, compilation->device_ids);
  }
  return compilation;
}

CompilationRef ProgramCache::FindUnfinished(const Recording& recording, const Piece& piece,
                                            const Demand& demand) {
  std::vector<std::weak_ptr<Compilation>>& begun = unfinished_[piece.key];
  std::erase_if(begun, std::mem_fn(&std::weak_ptr<Compilation>::expired));
  for (const std::weak_ptr<Compilation>& weak : begun) {
    CompilationRef one = weak.lock();
    if (one && Satisfies(one->assembly.program, recording, piece, demand)) return one;
  }
  return nullptr;
}

CompilationRef ProgramCache::Begin(const Recording& recording, const Piece& piece,
                                   const Demand& demand) {
  std::span ids = DeviceIdsOf(piece);
  auto compilation = std::make_shared<Compilation>(Assemble(recording, piece, demand),
                                                   Dims(ids.begin(), ids.end()));
  compilation->last_site = piece.nodes.back().site;
  compilation->outcome.executable =
      cache::Find(compilation->assembly.program.text_hash, compilation->device_ids);
  if (!compilation->is_done()) compilation->why = history_.Add(piece, demand, recording.ticket);
  if (!settings().allows_compilation && !compilation->why.site)
    compilation->why.site = SiteOfNewShape(piece);
  unfinished_[piece.key].push_back(compilation);
  return compilation;
}

Compiled ProgramCache::Add(const Piece& piece, const Demand& demand,
                           const Compilation& compilation) {
  std::erase_if(unfinished_[piece.key], [&](const std::weak_ptr<Compilation>& weak) {
    return weak.lock().get() == &compilation;
  });
  const auto& [executable, error] = compilation.outcome;
  if (error) {
    if (!IsForbiddance(error)) NoteFailure(piece, demand, error);
    std::rethrow_exception(error);
  }
  auto program = std::make_shared<const Program>(compilation.assembly.program);
  std::vector<ProgramRef>& programs = programs_[piece.key];
  std::erase_if(programs, [&](const ProgramRef& old) {
    return piece.collective && old->text_hash == program->text_hash;
  });
  if (programs.size() == kProgramsPerPiece) programs.erase(programs.begin());
  programs.push_back(program);
  return {program, executable};
}

// Several ops can still run in parts. One op has no such way out, and its failure may pass, so it
// is tried again at once, and then at ever longer intervals.
void ProgramCache::NoteFailure(const Piece& piece, const Demand& demand, std::exception_ptr error) {
  Failure& failure = failures_[KeyOf(piece, demand)];
  int pause = failure.error ? std::min(8 * failure.pause + 8, kMostRepeats) : 0;
  if (piece.nodes.size() > 1) pause = kMostRepeats;
  failure = {std::move(error), pause, pause};
}

Compilation::Outcome Compilation::Run() const {
  Note note = why;
  if (!note.site && !CurrentSite()) note.site = last_site;
  try {
    if (ahead.valid()) return {cache::Await(ahead, note)};
    return {cache::GetOrCompile(assembly.stablehlo, assembly.program.text_hash, device_ids, note)};
  } catch (const Interruption&) {
    throw;
  } catch (const std::exception&) {
    return {.error = std::current_exception()};
  }
}

}  // namespace torch_tpu::execute
