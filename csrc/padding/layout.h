// How an array lies in a buffer that has room for it to grow.
#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "base/hash.h"
#include "base/type.h"

namespace torch_tpu::padding {

// One dimension. It is a product of factors that are padded one by one, so that flattening
// [batch, length] and taking it apart again moves no element.
class Axis {
 public:
  struct Factor {
    int64_t size;
    int64_t bound;
    // A program knows only the bound, and gets the size when it runs.
    bool is_dynamic;

    bool operator==(const Factor&) const = default;
  };

  static Axis Fixed(int64_t size);
  static Axis Dynamic(int64_t size, int64_t bound);

  // Makes `factor` the innermost.
  void Append(const Factor& factor);

  const std::vector<Factor>& factors() const { return factors_; }
  int64_t size() const;
  int64_t bound() const;
  bool is_dynamic() const;
  // Whether all of its elements come before all of its padding.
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
// Of the sizes as well as the bounds.
Hash HashOf(const Layout& layout);

Axis Merged(const Layout& layout);
// Null if that would divide a factor that moves.
std::optional<Layout> Split(const Axis& axis, const Dims& sizes);

// Visits each run of elements that lie together in both the exact array and the padded one.
void ForEachRun(const Layout& layout,
                const std::function<void(int64_t exact, int64_t padded, int64_t count)>& visit);

}  // namespace torch_tpu::padding
