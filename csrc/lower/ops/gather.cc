// Reading elements by index.

#include "lower/advanced_index.h"
#include "lower/common.h"

namespace torch_tpu::lower {
namespace {

Value IndexSelect(const Value& self, int64_t dim, const Value& index) {
  TPU_REQUIRE(index.rank() <= 1 && (self.rank() > 0 || index.numel() == 1));
  Value x = AtLeast1D(self);
  Value taken = Take(x, dim, CheckedIndex(Flatten(index), x.size(WrapDim(dim, x.rank()))));
  return self.rank() == 0 ? Reshape(taken, {}) : taken;
}

Value GatherAlong(const Value& self, int64_t dim, const Value& index) {
  Value x = AtLeast1D(self);
  return TakeAlong(x, dim,
                   CheckedIndex(AtLeast1D(index), x.size(dim), Negative::kRejected,
                                Check::Raises::kRuntimeError));
}

Value TakeFlat(const Value& x, const Value& index) {
  TPU_REQUIRE(index.dtype() == DType::Long);
  return Take(Flatten(x), 0, CheckedIndex(index, x.numel(), Negative::kWraps));
}

Value Index(const Value& x, const Values& entries) {
  AdvancedIndex index(x, entries);
  return Transpose(Gather(x, index.dims, index.positions), index.ResultOrder());
}

Value NonzeroStatic(const Value& x, int64_t size, int64_t fill) {
  TPU_REQUIRE(size >= 0);
  if (x.rank() == 0 || x.numel() == 0) return Constant(fill, DType::Long, {size, x.rank()});
  Value flat = TruePositions(Flatten(Convert(x, DType::Bool)), size);
  Values coordinates;
  for (int64_t dim = 0; dim < x.rank(); ++dim) {
    Value coordinate = flat / Product(Trailing(x.shape(), x.rank() - dim - 1)) % x.size(dim);
    coordinates.push_back(Select(flat < 0, fill, Convert(coordinate, DType::Long)));
  }
  return Stack(coordinates, 1);
}

int64_t ReadCount(const Value& mask) {
  return ReadSize(Sum(Convert(mask, IndexDType(mask.numel())), AllDims(mask)));
}

Value Nonzero(const Value& x) { return NonzeroStatic(x, ReadCount(Convert(x, DType::Bool)), 0); }

Value MaskedSelect(const Value& x, const Value& mask) {
  TPU_REQUIRE(IsBool(mask));
  Values pair = Broadcast({x, mask});
  return Take(Flatten(pair[0]), 0, TruePositions(Flatten(pair[1]), ReadCount(pair[1])));
}

// Repeats each position as often as `repeats` says: [2, 0, 1] gives [0, 0, 2].
Value RepeatedPositions(const Value& repeats, std::optional<int64_t> known_size) {
  TPU_REQUIRE(repeats.rank() == 1 &&
              (repeats.dtype() == DType::Long || repeats.dtype() == DType::Int));
  CheckAll(repeats >= 0, "repeats can not be negative");
  Value total = Sum(Convert(repeats, DType::Long), {0});
  int64_t size = known_size ? *known_size : ReadSize(total);
  if (known_size) CheckRange(total, size, size, "the repeats add up to {}, not to output_size");
  Value ends = Cumsum(Convert(repeats, IndexDType(size)), 0);
  return Convert(InsertionPoints(ends, Iota({size}, 0, ends.dtype()), /*right=*/true),
                 repeats.dtype());
}

enum class Half : bool { kLower, kUpper };

template <Half kHalf>
Value TrianglePositions(int64_t rows, int64_t columns, int64_t offset, std::optional<DType> dtype) {
  TPU_REQUIRE(rows >= 0 && columns >= 0);
  // The offset of the highest diagonal that belongs to the lower part.
  int64_t edge = std::clamp(offset, -rows - 1, columns + 1) - (kHalf == Half::kUpper);
  int64_t below = 0;
  for (int64_t row = 0; row < rows; ++row) below += std::clamp<int64_t>(row + edge + 1, 0, columns);
  Value is_below = Iota({rows, columns}, 1) - Iota({rows, columns}, 0) <= edge;
  Value positions = kHalf == Half::kLower ? NonzeroStatic(is_below, below, 0)
                                          : NonzeroStatic(~is_below, rows * columns - below, 0);
  return Convert(SwapLastDims(positions), dtype.value_or(DType::Long));
}

const Table kOps = {
    {"index_select", kStorable, IndexSelect, {.forbids_overlap = true}},
    {"gather", kStorable, GatherAlong, {.forbids_overlap = true}},
    {"take", kAll, TakeFlat, {.forbids_overlap = true}},
    {"index.Tensor", kStorable, Index},
    {"nonzero_static", kAll, NonzeroStatic},
    {"nonzero", kAll, Nonzero, {.strides = Strides::kColumnMajor}},
    {"masked_select", kAll, MaskedSelect, {.forbids_overlap = true}},
    {"repeat_interleave.Tensor", kInts, RepeatedPositions},
    {"tril_indices", kAll, TrianglePositions<Half::kLower>},
    {"triu_indices", kAll, TrianglePositions<Half::kUpper>},
};

}  // namespace
}  // namespace torch_tpu::lower
