// Distinct elements.

#include "lower/common.h"

namespace torch_tpu::lower {
namespace {

// Whether each slice along the first dimension differs from the one before it.
Value StartsRun(const Value& x) {
  Value differs = NotEqual(x, PadDim(x, ZeroOf(x), 0, 1, -1));
  return Max(differs, Range(1, x.rank())) | Equal(Iota({x.size(0)}, 0), 0);
}

// Groups equal consecutive slices into runs. Returns the first slice of each run, the run that each
// slice belongs to, and the length of each run.
Values Runs(const Value& x) {
  Value starts = StartsRun(x);
  Value ones = Convert(starts, IndexDType(x.size(0)));
  Value firsts = TruePositions(starts, ReadSize(Sum(ones, {0})));
  Value ends = PadDim(firsts, Constant(x.size(0), firsts.dtype()), 0, -1, 1);
  return {Take(x, 0, firsts), Convert(Cumsum(ones, 0) - 1, DType::Long),
          Convert(ends - firsts, DType::Long)};
}

// Returns the permutation that sorts the slices lexicographically. It sorts stably by each column
// in turn, starting from the last.
Value LexicalOrder(const Value& x) {
  Value rows = Reshape(x, {x.size(0), x.numel() / x.size(0)});
  Value start = Iota({x.size(0)}, 0, IndexDType(x.size(0)));
  if (x.rank() == 1) return Sort({x, start}, 0, SortsBefore)[1];
  return For(rows.size(1), {start}, [&](const Value& i, const Values& order) -> Values {
    Value column = Take(rows, 1, rows.size(1) - 1 - i);
    return {Sort({Take(column, 0, order[0]), order[0]}, 0, SortsBefore)[1]};
  })[0];
}

enum class Neighbours : bool { kAfterSorting, kAsTheyAre };

Values Unique(const Value& self, Neighbours neighbours, std::optional<int64_t> dim,
              bool wants_inverse, bool wants_counts) {
  Value x = dim ? MoveDim(self, *dim, 0) : Flatten(self);
  TPU_REQUIRE(x.rank() > 0 && Product(Trailing(x.shape(), x.rank() - 1)) > 0);
  Value none = Constant(0, DType::Long, {0});
  Values runs = {x, none, none};
  if (x.numel() > 0 && neighbours == Neighbours::kAsTheyAre) {
    runs = Runs(x);
  } else if (x.numel() > 0) {
    Value order = LexicalOrder(x);
    runs = Runs(Take(x, 0, order));
    runs[1] = Scatter(runs[1], {0}, {order}, runs[1], Overwrite);
  }
  // With `dim`, PyTorch returns the inverse and the counts whether or not they were requested.
  if (dim) return {MoveDim(runs[0], 0, *dim), runs[1], runs[2]};
  return {runs[0], wants_inverse || wants_counts ? Reshape(runs[1], self.shape()) : none,
          wants_counts ? runs[2] : none};
}

const Table kOps = {
    {"_unique2", kOrdered,
     [](Value x, Unused /*sorted*/, bool inverse, bool counts) {
       return Unique(x, Neighbours::kAfterSorting, {}, inverse, counts);
     }},
    {"_unique", kOrdered,
     [](Value x, Unused /*sorted*/, bool inverse) -> Values {
       Values all = Unique(x, Neighbours::kAfterSorting, {}, inverse, false);
       return {all[0], all[1]};
     }},
    {"unique_dim", kOrdered,
     [](Value x, int64_t dim) { return Unique(x, Neighbours::kAfterSorting, dim, true, true); }},
    {"unique_consecutive", kOrdered,
     [](Value x, bool inverse, bool counts, std::optional<int64_t> dim) {
       if (x.rank() == 1 && dim == 0) dim.reset();
       return Unique(x, Neighbours::kAsTheyAre, dim, inverse, counts);
     }},
};

}  // namespace
}  // namespace torch_tpu::lower
