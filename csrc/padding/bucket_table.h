#pragma once

#include <memory>
#include <span>

#include "padding/extents.h"

namespace torch_tpu::padding {

using ExtentsRef = std::shared_ptr<const Extents>;

// The buckets of functions that run together. They are the coarsest ones whose padding costs a TPU
// little, and extents that move together change their buckets together. The table depends only on
// the functions and their inputs, so every process makes the same one.
class BucketTable {
 public:
  BucketTable() = default;
  explicit BucketTable(std::span<const ExtentsRef> functions);

  // Returns the extent to which `function` pads a dynamic dimension of this size.
  int64_t BucketOf(const Extents& function, int64_t size) const;

 private:
  void Share(std::span<const ExtentsRef> functions);
  // Enters the bounds of merged dimensions, which are the products of their factors' bounds.
  void AddMerges(std::span<const ExtentsRef> functions, bool only_of_indices);
  bool IsAffordable(std::span<const ExtentsRef> functions) const;
  int64_t BoundOf(int64_t size) const;

  int64_t (*bucket_)(int64_t size) = FineBucket;
  // The sizes that take a larger bound than `bucket_` gives them, because of another size.
  std::map<int64_t, int64_t> shared_;
};

}  // namespace torch_tpu::padding
