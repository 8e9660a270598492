// How an array lies in a padded buffer. This is unrelated to XLA's tiled layouts and c10::Layout.
#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "base/hash.h"
#include "base/type.h"
#include "padding/buckets.h"

namespace torch_tpu::padding {

// One dimension of a padded array. It is a product of factors, each padded from its size to its
// bound. For example, [2, 3] with 3 padded to 4 flattens to "a b c _ d e f _". Keeping the factors
// lets a reshape flatten [batch, length] and split it again without moving any element.
class Axis {
 public:
  struct Factor {
    int64_t size;
    int64_t bound;
    // If true, the program's text holds only the bound, and the size is a runtime scalar.
    bool is_dynamic;

    bool operator==(const Factor&) const = default;
  };

  static Axis Fixed(int64_t size);
  static Axis Dynamic(int64_t size, int64_t bound);

  // Appends `factor` as the innermost factor.
  void Append(const Factor& factor);

  const std::vector<Factor>& factors() const { return factors_; }
  int64_t size() const;
  int64_t bound() const;
  bool is_dynamic() const;
  // Whether all elements come before all padding, as in "a b c d e f _ _".
  bool is_compact() const;
  Axis Compacted() const;

  bool operator==(const Axis&) const = default;

 private:
  std::vector<Factor> factors_;
};

using Layout = std::vector<Axis>;

Layout Exact(const Dims& shape);
Dims Bounds(const Layout& layout);
bool IsDynamic(const Layout& layout);
// Hashes the sizes as well as the bounds.
Hash HashOf(const Layout& layout);

Axis Merged(const Layout& layout);
// Splits an axis into dimensions of these sizes. Returns null if that would divide a dynamic
// factor, or if the factors do not line up with the sizes.
std::optional<Layout> Split(const Axis& axis, const Dims& sizes);

// Returns the groups of a reshape, each of which is the fewest dimensions of `from` and of `to`
// that hold the same elements. Neither shape may be empty of elements.
std::vector<std::pair<Dims, Dims>> ReshapeGroups(const Dims& from, const Dims& to);

// Returns the layout with the bucket of each dynamic factor as that factor's bound.
Layout Rebucketed(const Layout& layout, const BucketOf& bucket_of);

// Visits each run of elements that is contiguous in both the exact array and the padded one, with
// its offset in each and its length.
void ForEachRun(const Layout& layout,
                const std::function<void(int64_t exact, int64_t padded, int64_t count)>& visit);

}  // namespace torch_tpu::padding
