#pragma once

#include <array>
#include <bit>

#include "base/mesh.h"

namespace torch_tpu {

// How an array is divided among the chips of the mesh: each sub-axis splits one dimension evenly,
// or none. Where several split one dimension, the earlier ones make the larger parts. By default,
// every chip has the whole array.
class Sharding {
 public:
  static constexpr int64_t kNoDim = -1;

  // `dims` has the dimension that each sub-axis splits, or kNoDim.
  static Sharding Of(const Dims& dims);

  int64_t DimOf(int sub_axis) const { return dims_[sub_axis] - 1; }
  bool Uses(int sub_axis) const { return DimOf(sub_axis) != kNoDim; }
  void Set(int sub_axis, int64_t dim) { dims_[sub_axis] = static_cast<uint8_t>(dim + 1); }
  bool is_replicated() const { return bits() == 0; }
  uint64_t bits() const { return std::bit_cast<uint64_t>(dims_); }
  bool operator==(const Sharding&) const = default;

  // Into how many parts the dimension is split.
  int64_t PartsOf(int64_t dim) const;
  // Whether the sub-axis divides what the others have left of the dimension.
  bool CanSplit(const Dims& shape, int64_t dim, int sub_axis) const;
  // Returns the sharding without the splits that do not divide this shape.
  Sharding FittedTo(const Dims& shape) const;

  Type ShardType(Type whole) const;
  // The position in the whole array of the first element of a chip's shard.
  Dims ShardStart(const Dims& shape, int64_t chip) const;

  // The names of the axes that split the dimension.
  std::vector<std::string> AxesOf(int64_t dim) const;
  // Returns the sharding as Python shows it, such as "(data, None)". A dimension that takes only
  // a part of an axis also shows its number of parts, as in "(data:2, None)".
  std::string Spelling(int64_t rank) const;

 private:
  // One more than each sub-axis's dimension. A mesh of 64 chips has six sub-axes.
  std::array<uint8_t, 8> dims_{};
};

}  // namespace torch_tpu
