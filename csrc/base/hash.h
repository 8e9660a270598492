#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <span>
#include <string>
#include <string_view>

namespace torch_tpu {

// A running 128-bit hash. Caches trust it without comparing contents, so 64 bits are too few.
class Hash {
 public:
  Hash& Add(uint64_t word) {
    low_ = Fold(low_ ^ word, 0x9e3779b97f4a7c15);
    high_ = Fold(high_ + word, 0xd6e8feb86659fd93);
    return *this;
  }

  Hash& Add(const Hash& other) { return Add(other.low_).Add(other.high_); }

  Hash& Add(std::span<const int64_t> words) {
    Add(words.size());
    for (int64_t word : words) Add(word);
    return *this;
  }

  Hash& Add(std::string_view bytes) {
    Add(bytes.size());
    for (size_t at = 0; at < bytes.size(); at += sizeof(uint64_t)) {
      uint64_t word = 0;
      std::memcpy(&word, &bytes[at], std::min(sizeof(word), bytes.size() - at));
      Add(word);
    }
    return *this;
  }

  std::string Hex() const {
    std::string text;
    for (uint64_t half : {high_, low_}) {
      for (int shift = 60; shift >= 0; shift -= 4) text += "0123456789abcdef"[(half >> shift) & 15];
    }
    return text;
  }

  bool operator==(const Hash&) const = default;

  struct Bucket {
    size_t operator()(const Hash& hash) const { return hash.low_; }
  };

 private:
  static uint64_t Fold(uint64_t word, uint64_t multiplier) {
    // The addend keeps zero from being a fixed point.
    __uint128_t product = static_cast<__uint128_t>(word) * multiplier + 0x2545f4914f6cdd1d;
    return static_cast<uint64_t>(product) ^ static_cast<uint64_t>(product >> 64);
  }

  uint64_t low_ = 0x243f6a8885a308d3;
  uint64_t high_ = 0x13198a2e03707344;
};

}  // namespace torch_tpu
