#pragma once

#include "padding/dynamism.h"
#include "padding/layout.h"

namespace torch_tpu::padding {

// What the choice of buckets has to know about one function: the sizes of its dynamic dimensions,
// how they follow from each other, and what padding them would cost.
struct Extents {
  // An array that has dynamic dimensions of these sizes.
  struct Array {
    double bytes;
    Dims sizes;
  };
  // A dimension that a reshape merges from others, or splits into them.
  struct Merge {
    int64_t size;
    Dims dynamic_factors;
    // True for indices, which ops also make afresh in the merged shape, as `arange` and `sort` do.
    bool is_of_indices;
  };
  // An argument's dimension to which a few elements are appended, as in a key-value cache.
  struct Growth {
    int64_t from;
    int64_t to;
  };
  // The extent that `count` elements cover when they are `step` apart, as on a diagonal.
  struct Stretch {
    int64_t size;
    int64_t count;
    int64_t step;
  };

  Extents(const hlo::Region& function, const Dynamism& dynamism);
  // Describes an array that an earlier program has padded. Its merged dimensions keep their
  // factors.
  explicit Extents(const Layout& layout);

  std::set<int64_t> sizes;
  // The largest array for each combination of sizes.
  std::vector<Array> arrays;
  std::vector<Merge> merges;
  std::vector<Growth> growths;
  std::vector<Stretch> stretches;
  // The lengths of the sequences of token ids that the function looks up.
  Dims lengths;
  double flops = 0;
  // If the function has products: the bytes of its arguments that have no dynamic dimension.
  double weight_bytes = 0;
  // Null unless the function has buckets of its own, whatever the functions around it have.
  int64_t (*own_bucket)(int64_t size) = nullptr;
};

}  // namespace torch_tpu::padding
