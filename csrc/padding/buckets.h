// The extents that a dynamic dimension is padded to.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

namespace torch_tpu::padding {

// A TPU's tiles are 128 wide. Finer steps than that would cost compilations and save nothing.
constexpr int64_t kTileWidth = 128;

// Powers of two up to a tile, then whole tiles, and from 1,024 on four buckets per doubling.
inline int64_t FineBucket(int64_t size) {
  auto power = static_cast<int64_t>(std::bit_ceil<uint64_t>(size));
  int64_t step = std::max(kTileWidth, power / 8);
  return std::min(power, (size + step - 1) / step * step);
}

// For arrays whose padding costs next to nothing: powers of two, from 512 on.
inline int64_t CoarseBucket(int64_t size) {
  return std::max(static_cast<int64_t>(std::bit_ceil<uint64_t>(size)), 4 * kTileWidth);
}

}  // namespace torch_tpu::padding
