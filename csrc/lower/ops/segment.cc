// Arrays in which segments of different lengths follow one another.

#include "lower/common.h"

namespace torch_tpu::lower {
namespace {

// The segments along `axis` of an array. They may differ between the positions before that axis.
class Segments {
 public:
  Segments(const Value& data, int64_t axis, const Optional& lengths, const Optional& offsets,
           bool may_end_early = true)
      : axis_(WrapDim(axis, data.rank())) {
    TPU_REQUIRE(lengths || offsets);
    Value given = offsets ? *offsets : *lengths;
    TPU_REQUIRE(IsInteger(given) &&
                Leading(given.shape(), 1) == Pick(data.shape(), Range(0, axis_)));
    given = Convert(given, IndexDType(data.size(axis_)));
    Value starts = offsets ? given : PadDim(Cumsum(given, -1), ZeroOf(given), -1, 1, 0);
    int64_t count = starts.size(-1) - 1;
    lengths_ = SliceDim(starts, -1, 1, count + 1) - SliceDim(starts, -1, 0, count);
    CheckAll(lengths_ >= 0, "lengths contains negative value!");
    CheckRange(At(starts, -1, count), may_end_early ? 0 : data.size(axis_), data.size(axis_),
               "the segments end at {}, which does not match the size of the data");

    Dims rows = WithSize(starts.shape(), -1, data.size(axis_));
    for (int64_t dim = 0; dim < axis_; ++dim) indices_.push_back(Iota(rows, dim, given.dtype()));
    Value segment = InsertionPoints(starts, Iota(rows, -1, given.dtype()), /*right=*/true) - 1;
    indices_.push_back(Convert(segment, given.dtype()));
    is_inside_ = (indices_.back() >= 0) & (indices_.back() < count);
  }

  Value Reduce(const Value& x, const Value& initial, const Combine& combine) const {
    Value start = BroadcastTo(initial, WithSize(x.shape(), axis_, lengths_.size(-1)));
    return Scatter(start, Range(0, axis_ + 1), indices_, x, combine);
  }
  Value Count(const Value& flags, DType dtype) const {
    return Reduce(Convert(flags, dtype), Constant(0, dtype), std::plus<>());
  }
  // Gives each element its segment's value, or zero if it is in none.
  Value Spread(const Value& reduced) const {
    Value spread = Gather(reduced, Range(0, axis_ + 1), indices_);
    return Select(BroadcastInDim(is_inside_, spread.shape(), AllDims(is_inside_)), spread, 0);
  }
  Value LengthsLike(const Value& reduced) const {
    return BroadcastInDim(Convert(lengths_, reduced.dtype()), reduced.shape(), AllDims(lengths_));
  }

 private:
  int64_t axis_;
  Value lengths_, is_inside_;
  Values indices_;
};

using Initial = std::optional<c10::Scalar>;

bool IsGreatest(const std::string& kind) { return kind == "max" || kind == "amax"; }
bool IsLeast(const std::string& kind) { return kind == "min" || kind == "amin"; }

Value ReduceSegments(const Value& data, const std::string& kind, const Optional& lengths,
                     const Optional& indices, const Optional& offsets, int64_t axis,
                     bool is_unchecked, const Initial& initial) {
  TPU_REQUIRE(!indices);
  Segments segments(data, axis, lengths, offsets, /*may_end_early=*/is_unchecked || offsets);
  Value x = Widen(data);
  auto reduced = [&](double identity, const Combine& combine) {
    return segments.Reduce(x, Constant(initial.value_or(identity), x.dtype()), combine);
  };
  if (IsGreatest(kind)) return Convert(reduced(-kInfinity, Both<Maximum>), data.dtype());
  if (IsLeast(kind)) return Convert(reduced(kInfinity, Both<Minimum>), data.dtype());
  if (kind == "prod") return Convert(reduced(1, std::multiplies<>()), data.dtype());
  TPU_REQUIRE(kind == "sum" || kind == "mean");
  Value sums = reduced(0, std::plus<>());
  if (kind == "sum") return Convert(sums, data.dtype());
  return Convert(sums / Maximum(segments.LengthsLike(sums), initial ? 1 : 0), data.dtype());
}

// The product of each element's fellows in its segment, which a division gives only without zeros.
Value ProductOfOthers(const Segments& segments, const Value& x, const Initial& initial) {
  Value is_odd = Equal(x, 0) | IsNan(x);
  Value usual = Select(is_odd, 1, x);
  Value start = Constant(initial.value_or(1), x.dtype());
  Value product = segments.Spread(segments.Reduce(usual, start, std::multiplies<>())) / usual;
  auto another_is = [&](const Value& flags) {
    return segments.Spread(segments.Count(flags, x.dtype())) > Convert(flags, x.dtype());
  };
  return Select(another_is(IsNan(x)), kNan, Select(another_is(Equal(x, 0)), 0, product));
}

Value ReduceSegmentsBackward(const Value& narrow_grad, const Value& out, const Value& data,
                             const std::string& kind, const Optional& lengths,
                             const Optional& offsets, int64_t axis, const Initial& initial) {
  Segments segments(data, axis, lengths, offsets);
  Value grad = Widen(narrow_grad);
  if (kind == "mean") grad = grad / Maximum(segments.LengthsLike(grad), 1);
  grad = segments.Spread(grad);
  if (kind == "prod") grad = grad * ProductOfOthers(segments, Widen(data), initial);
  if (IsGreatest(kind) || IsLeast(kind)) {
    Value wins = Equal(data, segments.Spread(out)) | IsNan(data);
    Value ties = segments.Spread(segments.Count(wins, grad.dtype()));
    // PyTorch shares only a positive gradient among ties.
    grad = Select(wins, Select(grad > 0, grad / ties, grad), 0);
  }
  return Convert(grad, data.dtype());
}

Value OnlyOffsets(const Values& offsets, int64_t total) {
  TPU_REQUIRE(offsets.size() == 1 && offsets[0].rank() == 1 && offsets[0].numel() > 0);
  CheckRange(offsets[0], 0, total, "the offset {} is outside the jagged tensor's values");
  return Convert(offsets[0], IndexDType(total));
}

Value WhereRowsAre(const Value& is_present, const Value& rows, const Value& otherwise) {
  return Select(BroadcastInDim(is_present, rows.shape(), AllDims(is_present)), rows, otherwise);
}

Value JaggedToPadded(const Value& values, const Values& offsets, const Dims& longest,
                     const RuntimeScalar& fill) {
  TPU_REQUIRE(longest.size() == 1 && values.rank() > 0);
  Value starts = OnlyOffsets(offsets, values.size(0));
  Dims grid = {starts.numel() - 1, longest[0]};
  auto column = [&](int64_t first) {
    return Unsqueeze(SliceDim(starts, 0, first, first + grid[0]), 1);
  };
  Value rows = column(0) + Iota(grid, 1, starts.dtype());
  Value padding = Convert(fill, values.dtype());
  if (values.size(0) == 0)
    return BroadcastTo(padding, Join(grid, Trailing(values.shape(), values.rank() - 1)));
  return WhereRowsAre(rows < column(1), Take(values, 0, rows), padding);
}

Value PaddedToJagged(const Value& padded, const Values& offsets, std::optional<int64_t> total) {
  TPU_REQUIRE(offsets.size() == 1 && padded.rank() > 1 && offsets[0].numel() == padded.size(0) + 1);
  int64_t count = total ? *total : ReadSize(At(offsets[0], 0, padded.size(0)));
  Value starts = OnlyOffsets(offsets, count);
  Dims shape = Join({count}, Trailing(padded.shape(), padded.rank() - 2));
  if (padded.numel() == 0) return Constant(0, padded.dtype(), shape);
  Value rows = Iota({count}, 0, starts.dtype());
  Value segment = Convert(InsertionPoints(starts, rows, /*right=*/true) - 1, rows.dtype());
  Value position = rows - Take(starts, 0, segment);
  Value is_present = (segment >= 0) & (segment < padded.size(0)) & (position < padded.size(1));
  return WhereRowsAre(is_present, Gather(padded, {0, 1}, {segment, position}), ZeroOf(padded));
}

const Table kOps = {
    {"segment_reduce", kFloats, ReduceSegments},
    {"_segment_reduce_backward", kFloats, ReduceSegmentsBackward},
    {"_jagged_to_padded_dense_forward", kAll, JaggedToPadded},
    {"_padded_dense_to_jagged_forward", kAll, PaddedToJagged},
};

}  // namespace
}  // namespace torch_tpu::lower
