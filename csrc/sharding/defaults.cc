#include "sharding/defaults.h"

#include <algorithm>

namespace torch_tpu::sharding {
namespace {

using SubAxes = std::vector<int>;

// Splits `dim` by the sub-axes, and goes on to the next dimension once one element is left. Returns
// whether all of them have found a place before dimension `end`.
bool SplitFrom(Sharding& sharding, const Dims& shape, int64_t dim, int64_t end,
               const SubAxes& sub_axes) {
  bool has_placed_all = true;
  for (int sub_axis : sub_axes) {
    while (dim < end && sharding.PartsOf(dim) == shape[dim]) ++dim;
    bool fits = dim < end && sharding.CanSplit(shape, dim, sub_axis);
    if (fits) sharding.Set(sub_axis, dim);
    has_placed_all &= fits;
  }
  return has_placed_all;
}

Sharding SpreadAxis(Sharding sharding, const Dims& shape, const SubAxes& sub_axes) {
  int64_t rank = std::ssize(shape);
  Dims dims = Range(0, rank);
  std::ranges::stable_partition(dims, [&](int64_t dim) { return sharding.PartsOf(dim) == 1; });
  for (int64_t dim : dims) {
    Sharding attempt = sharding;
    if (SplitFrom(attempt, shape, dim, rank, sub_axes)) return attempt;
  }
  for (int sub_axis : sub_axes) {
    auto fits = [&](int64_t dim) { return sharding.CanSplit(shape, dim, sub_axis); };
    if (auto dim = std::ranges::find_if(dims, fits); dim != dims.end())
      sharding.Set(sub_axis, *dim);
  }
  return sharding;
}

}  // namespace

int64_t& LeastLargeElements() {
  static int64_t elements = int64_t{1} << 15;
  return elements;
}

Sharding Spread(Sharding sharding, const Dims& shape) {
  std::vector<SubAxes> unused(mesh().axes().size());
  for (int i = 0; i < mesh().sub_axis_count(); ++i) {
    if (!sharding.Uses(i)) unused[mesh().sub_axes()[i].axis].push_back(i);
  }
  for (const SubAxes& sub_axes : unused) sharding = SpreadAxis(sharding, shape, sub_axes);
  return sharding;
}

Sharding DefaultFor(const Dims& shape) {
  return IsOnMesh() && IsLarge(shape) ? Spread({}, shape) : Sharding();
}

Sharding ByRows(const Dims& shape) {
  SubAxes sub_axes;
  for (int i = 0; i < mesh().sub_axis_count(); ++i) {
    if (mesh().sub_axes()[i].splits_rows) sub_axes.push_back(i);
  }
  Sharding sharding;
  SplitFrom(sharding, shape, 0, std::ssize(shape) - 1, sub_axes);
  return sharding;
}

Sharding Reshaped(const Sharding& sharding, const Dims& from, const Dims& to) {
  // A sub-axis cuts each of some number of equal runs of the flat array. It keeps its elements if
  // it cuts as many runs in the new shape.
  auto runs_before = [](const Sharding& earlier, const Dims& shape, int64_t dim) {
    return Product(Dims(shape.begin(), shape.begin() + dim)) * earlier.PartsOf(dim);
  };
  Sharding seen;
  Sharding reshaped;
  for (int i = 0; i < mesh().sub_axis_count(); ++i) {
    if (!sharding.Uses(i)) continue;
    int64_t runs = runs_before(seen, from, sharding.DimOf(i));
    seen.Set(i, sharding.DimOf(i));
    for (int64_t dim = 0; dim < std::ssize(to) && !reshaped.Uses(i); ++dim) {
      if (runs_before(reshaped, to, dim) == runs && reshaped.CanSplit(to, dim, i)) {
        reshaped.Set(i, dim);
      }
    }
  }
  return reshaped;
}

}  // namespace torch_tpu::sharding
