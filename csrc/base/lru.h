#pragma once

#include <list>
#include <unordered_map>
#include <utility>

#include "base/hash.h"

namespace torch_tpu {

// A map that forgets its least recently used entry when it is full. Not thread-safe.
template <typename T>
class Lru {
 public:
  explicit Lru(size_t capacity) : capacity_(capacity) {}

  T* Find(const Hash& key) {
    auto found = index_.find(key);
    if (found == index_.end()) return nullptr;
    entries_.splice(entries_.begin(), entries_, found->second);
    return &found->second->second;
  }

  // Adds a default value if the key is new.
  T& operator[](const Hash& key) {
    if (T* found = Find(key)) return *found;
    Trim(capacity_ - 1);
    index_[key] = entries_.emplace(entries_.begin(), key, T{});
    return entries_.front().second;
  }

  size_t size() const { return entries_.size(); }

  // Keeps at most `count` entries.
  void Trim(size_t count) {
    for (; entries_.size() > count; entries_.pop_back()) index_.erase(entries_.back().first);
  }

 private:
  using Entries = std::list<std::pair<Hash, T>>;

  size_t capacity_;
  Entries entries_;
  std::unordered_map<Hash, typename Entries::iterator, Hash::Bucket> index_;
};

}  // namespace torch_tpu
