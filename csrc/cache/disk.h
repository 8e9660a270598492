#pragma once

#include <atomic>
#include <filesystem>
#include <optional>
#include <string>

#include "base/hash.h"

namespace torch_tpu::cache {

// A folder of entries that several processes may share. It never throws: an entry that cannot be
// read or is damaged is a miss, and one that cannot be written is skipped.
class DiskCache {
 public:
  // Entries are machine code, so a folder that other users can write to is used only if
  // `is_trusted`.
  DiskCache(std::filesystem::path directory, int64_t capacity_bytes, bool is_trusted);

  // Whether there is an entry, which may yet prove to be damaged.
  bool Has(const Hash& key) const;
  std::optional<std::string> Load(const Hash& key) const;
  void Store(const Hash& key, const std::string& payload);

 private:
  std::filesystem::path PathOf(const Hash& key) const;
  bool IsSafe(const std::filesystem::path& path) const;
  void EvictOldest() const;

  std::filesystem::path directory_;
  int64_t capacity_bytes_;
  bool is_trusted_;
  std::atomic<int64_t> bytes_until_eviction_ = 0;
};

}  // namespace torch_tpu::cache
