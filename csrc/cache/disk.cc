#include "cache/disk.h"

#include <c10/util/Exception.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <sstream>
#include <vector>

namespace torch_tpu::cache {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kExtension = ".xla";

// An entry is this header line, then the payload. The hash detects a damaged payload, or one that
// belongs to another key.
std::string Header(const Hash& key, std::string_view payload) {
  return "torch_tpu executable 1 " + Hash(key).Add(payload).Hex() + "\n";
}

}  // namespace

DiskCache::DiskCache(fs::path directory, int64_t capacity_bytes, bool is_trusted)
    : directory_(std::move(directory)), capacity_bytes_(capacity_bytes), is_trusted_(is_trusted) {
  std::error_code ignored;
  if (fs::is_directory(directory_, ignored) && !IsSafe(directory_)) {
    TORCH_WARN("torch_tpu: the cache in ", directory_,
               " is not used, because other users can write to it. TORCH_TPU_TRUST_CACHE=1 uses it "
               "all the same.");
  }
}

std::optional<std::string> DiskCache::Load(const Hash& key) const {
  std::error_code ignored;
  if (!IsSafe(directory_) || !IsSafe(PathOf(key)) || !fs::is_regular_file(PathOf(key), ignored))
    return std::nullopt;
  std::ostringstream contents;
  contents << std::ifstream(PathOf(key), std::ios::binary).rdbuf();
  std::string entry = std::move(contents).str();
  std::string payload = entry.substr(entry.find('\n') + 1);
  if (!entry.starts_with(Header(key, payload))) return std::nullopt;

  fs::last_write_time(PathOf(key), fs::file_time_type::clock::now(), ignored);
  return payload;
}

bool DiskCache::Has(const Hash& key) const {
  std::error_code ignored;
  return fs::exists(PathOf(key), ignored);
}

void DiskCache::Store(const Hash& key, const std::string& payload) {
  std::error_code error;
  fs::create_directories(directory_.parent_path(), error);
  mkdir(directory_.c_str(), S_IRWXU);
  if (!IsSafe(directory_)) return;

  // Write to a temporary file and rename it, so that readers never see a partial entry. The
  // temporary file has the extension of an entry, so one that a killed writer leaves behind is
  // eventually evicted.
  std::string draft = directory_ / ("draft-XXXXXX" + std::string(kExtension));
  int descriptor = mkstemps(draft.data(), kExtension.size());
  if (descriptor < 0) return;
  if (is_trusted_) fchmod(descriptor, S_IRUSR | S_IWUSR | S_IRGRP | S_IROTH);
  close(descriptor);
  std::ofstream file(draft, std::ios::binary);
  file << Header(key, payload) << payload;
  file.close();
  if (file) fs::rename(draft, PathOf(key), error);
  fs::remove(draft, error);

  // Listing the folder is slow, so evict only at the first write, and then after each sixteenth of
  // the capacity has been written.
  bytes_until_eviction_ -= std::ssize(payload);
  if (bytes_until_eviction_ < 0) {
    bytes_until_eviction_ = capacity_bytes_ / 16;
    EvictOldest();
  }
}

fs::path DiskCache::PathOf(const Hash& key) const {
  return directory_ / key.Hex().append(kExtension);
}

bool DiskCache::IsSafe(const fs::path& path) const {
  if (is_trusted_) return true;
  struct stat status{};
  return stat(path.c_str(), &status) == 0 && status.st_uid == geteuid() &&
         (status.st_mode & (S_IWGRP | S_IWOTH)) == 0;
}

void DiskCache::EvictOldest() const {
  struct Entry {
    fs::path path;
    fs::file_time_type used;
    uintmax_t bytes;
  };
  std::vector<Entry> entries;
  std::error_code error;
  for (fs::directory_iterator it(directory_, error), end; it != end; it.increment(error)) {
    Entry entry{it->path(), it->last_write_time(error), it->file_size(error)};
    if (!error && entry.path.extension() == kExtension) entries.push_back(entry);
  }
  std::ranges::sort(entries, std::greater<>(), &Entry::used);
  int64_t kept = 0;
  for (const Entry& entry : entries) {
    kept += static_cast<int64_t>(entry.bytes);
    if (kept > capacity_bytes_) fs::remove(entry.path, error);
  }
}

}  // namespace torch_tpu::cache
