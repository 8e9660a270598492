// Sorting, and the order statistics that follow from it.

#include "lower/common.h"

namespace torch_tpu::lower {
namespace {

Values Sorted(const Value& self, int64_t dim, bool descending) {
  Value x = AtLeast1D(self);
  Value positions = Iota(x.shape(), dim, IndexDType(x.size(WrapDim(dim, x.rank()))));
  return Sort({x, positions}, dim, [&](const Value& a, const Value& b) {
    return descending ? SortsBefore(b, a) : SortsBefore(a, b);
  });
}

Values Top(const Value& x, int64_t k, int64_t dim, bool largest) {
  if (largest && x.rank() > 0 && (x.dtype() == DType::Float || x.dtype() == DType::BFloat16)) {
    // TopK orders floats by their bits, which would put a NaN with its sign bit set last. So
    // replace every NaN by a positive one.
    Values top = TopK(MoveDim(Select(IsNan(x), kNan, x), dim, -1), k);
    return {MoveDim(top[0], -1, dim), MoveDim(top[1], -1, dim)};
  }
  Values sorted = Sorted(x, dim, largest);
  return {SliceDim(sorted[0], dim, 0, k), SliceDim(sorted[1], dim, 0, k)};
}

// Returns the element at index `rank` of each sorted row, and its position before sorting.
Values AtRank(const Value& x, const Values& sorted, const Value& rank, int64_t dim, bool keep) {
  Dims dims = ReducedDims(x, Dims{dim});
  Dims shape = keep && x.rank() > 0 ? WithSize(x.shape(), dim, 1)
                                    : Pick(x.shape(), OtherDims(dims, x.rank()));
  Value ranks = BroadcastTo(rank, WithSize(sorted[0].shape(), dim, 1));
  return {Reshape(TakeAlong(sorted[0], dim, ranks), shape),
          Reshape(Convert(TakeAlong(sorted[1], dim, ranks), DType::Long), shape)};
}

int64_t NonEmptySize(const Value& x, int64_t dim) {
  int64_t size = AtLeast1D(x).size(WrapDim(dim, x.rank()));
  TPU_REQUIRE(size > 0);
  return size;
}

Values KthValue(const Value& x, int64_t k, int64_t dim, bool keep) {
  TPU_REQUIRE(k >= 1 && k <= NonEmptySize(x, dim));
  return AtRank(x, Sorted(x, dim, false), Constant(k - 1, DType::Int), dim, keep);
}

enum class Nans : bool { kPropagate, kIgnore };

template <Nans kNans>
Values Median(const Value& x, int64_t dim, bool keep) {
  int64_t size = NonEmptySize(x, dim);
  Value numbers =
      Sum(Convert(~IsNan(AtLeast1D(x)), DType::Int), {WrapDim(dim, x.rank())}, kKeepDims);
  Value rank = (numbers - 1) / 2;
  if (kNans == Nans::kPropagate) rank = Select(numbers < size, numbers, rank);
  return AtRank(x, Sorted(x, dim, false), rank, dim, keep);
}

template <Nans kNans>
Value MedianOfAll(const Value& x) {
  return x.numel() == 0 ? Constant(kNan, x.dtype()) : Median<kNans>(Flatten(x), 0, false)[0];
}

// Returns the most frequent value (the least one if there is a tie), and its last position.
Values Mode(const Value& x, int64_t dim, bool keep) {
  int64_t size = NonEmptySize(x, dim);
  dim = WrapDim(dim, x.rank());
  Values sorted = Sorted(x, dim, false);
  Value rank = Iota(sorted[0].shape(), dim);
  Value starts_run = NotEqual(sorted[0], PadDim(sorted[0], ZeroOf(x), dim, 1, -1));
  Value length = rank - Scan(Select(starts_run, rank, 0), ZeroOf(rank), dim, Maximum);
  Value is_longest = Equal(length, Max(length, {dim}, kKeepDims));
  return AtRank(x, sorted, Min(Select(is_longest, rank, size), {dim}, kKeepDims), dim, keep);
}

Value SearchSorted(const Value& sequence, const Value& values, bool as_int32, bool right,
                   const std::optional<std::string>& side, const Optional& sorter) {
  TPU_REQUIRE(!side || *side == "right" || (*side == "left" && !right));
  TPU_REQUIRE(sequence.rank() == 1 ||
              (values.rank() > 0 && Leading(sequence.shape(), 1) == Leading(values.shape(), 1)));
  DType dtype = CommonDType({sequence, values});
  Value sorted = Convert(sequence, dtype);
  if (sorter) {
    TPU_REQUIRE(sorter->type == Type({sequence.shape(), DType::Long}));
    sorted = TakeAlong(sorted, -1,
                       CheckedIndex(*sorter, sequence.size(-1), Negative::kRejected,
                                    Check::Raises::kRuntimeError));
  }
  Value found = InsertionPoints(sorted, Convert(values, dtype), right || side == "right");
  return Convert(found, as_int32 ? DType::Int : DType::Long);
}

Value Bucketize(const Value& values, const Value& boundaries, bool as_int32, bool right) {
  TPU_REQUIRE(boundaries.rank() == 1);
  return SearchSorted(boundaries, values, as_int32, right, {}, {});
}

const Table kOps = {
    {"sort.stable", kOrdered,
     [](Value x, Unused /*stable*/, int64_t dim, bool descending) {
       return Sorted(x, dim, descending);
     }},
    {"topk", kReals, Top},
    {"kthvalue", kReals, KthValue, {.forbids_overlap = true}},
    {"median.dim", kReals, Median<Nans::kPropagate>},
    {"nanmedian.dim", kReals, Median<Nans::kIgnore>},
    {"median", kReals, MedianOfAll<Nans::kPropagate>},
    {"nanmedian", kReals, MedianOfAll<Nans::kIgnore>},
    {"mode", kOrdered, Mode},
    {"searchsorted.Tensor searchsorted.Scalar", kReals, SearchSorted},
    {"bucketize.Tensor bucketize.Scalar", kReals, Bucketize},
};

}  // namespace
}  // namespace torch_tpu::lower
