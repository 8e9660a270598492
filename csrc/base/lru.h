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

  // Returns the value for `key`, and inserts a default value if the key is new.
  T& operator[](const Hash& key) {
    if (T* found = Find(key)) return *found;
    Trim(capacity_ - 1);
    index_[key] = entries_.emplace(entries_.begin(), key, T{});
    return entries_.front().second;
  }

  size_t size() const { return entries_.size(); }

  // Erases the entries for which `condition(key, value)` holds, and returns how many there were.
  template <typename Condition>
  size_t EraseIf(const Condition& condition) {
    return entries_.remove_if([&](const auto& entry) {
      return condition(entry.first, entry.second) && index_.erase(entry.first) > 0;
    });
  }

  // Drops the least recently used entries until at most `count` remain.
  void Trim(size_t count) {
    for (; entries_.size() > count; entries_.pop_back()) index_.erase(entries_.back().first);
  }

 private:
  using Entries = std::list<std::pair<Hash, T>>;

  size_t capacity_;
  Entries entries_;
  std::unordered_map<Hash, typename Entries::iterator, Hash::Bucket> index_;
};

// An LRU cache for values that hold a function's text. A compiled graph's text is a thousand times
// as long as an op's, and each new shape adds another, so large entries have a separate, smaller
// capacity.
template <typename T>
class FunctionLru {
 public:
  const T* Find(const Hash& key) {
    const T* found = small_.Find(key);
    return found ? found : large_.Find(key);
  }

  const T& Add(const Hash& key, T value, size_t text_bytes) {
    return (text_bytes < kLargeBytes ? small_ : large_)[key] = std::move(value);
  }

 private:
  static constexpr size_t kLargeBytes = size_t{32} << 10;

  Lru<T> small_{16384};
  Lru<T> large_{256};
};

}  // namespace torch_tpu
