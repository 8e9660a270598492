// The extents that a dynamic dimension is padded to.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <functional>

namespace torch_tpu::padding {

// A TPU stores arrays in tiles of 8 x 128.
constexpr int64_t kTileHeight = 8;
constexpr int64_t kTileWidth = 128;

// Maps the size of a dynamic dimension to the extent that it is padded to.
using BucketOf = std::function<int64_t(int64_t size)>;

// Powers of two up to a tile, then whole tiles, and from 1,024 on four buckets per doubling.
inline int64_t FineBucket(int64_t size) {
  auto power = static_cast<int64_t>(std::bit_ceil<uint64_t>(size));
  int64_t step = std::max(kTileWidth, power / 8);
  return std::min(power, (size + step - 1) / step * step);
}

// The fine buckets, but only 8, 32 and 128 up to a tile.
inline int64_t MediumBucket(int64_t size) {
  if (size <= kTileHeight) return kTileHeight;
  return std::max(FineBucket(size), size <= 4 * kTileHeight ? 4 * kTileHeight : kTileWidth);
}

// The fine buckets, but only 8 and 128 up to a tile.
inline int64_t WideBucket(int64_t size) {
  return size <= kTileHeight ? kTileHeight : std::max(FineBucket(size), kTileWidth);
}

// For a vector of integers, whose padding costs next to nothing: powers of two, from 512 on.
inline int64_t CoarseBucket(int64_t size) {
  return std::max(static_cast<int64_t>(std::bit_ceil<uint64_t>(size)), 4 * kTileWidth);
}

// For a matrix of integers whose rows and columns both change: the coarse buckets, and 8.
inline int64_t CoarseBucketOfMatrix(int64_t size) {
  return size <= kTileHeight ? kTileHeight : CoarseBucket(size);
}

// For tests: every dynamic dimension gets some padding.
inline int64_t PoisonousBucket(int64_t size) { return size + 2; }

}  // namespace torch_tpu::padding
