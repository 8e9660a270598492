// Histograms.

#include "lower/common.h"

namespace torch_tpu::lower {
namespace {

// Sums the weights into the bins at `positions`, or counts if there are no weights. Negative
// positions are ignored.
Value Tally(const Value& positions, int64_t bins, const Optional& weights, DType dtype) {
  Value terms = weights ? Flatten(Convert(*weights, WideDType(dtype)))
                        : Constant(1, IndexDType(positions.numel()));
  return Convert(
      Scatter(Constant(0, terms.dtype(), {bins}), {0}, {Flatten(positions)}, terms, std::plus<>()),
      dtype);
}

Value Bincount(const Value& x, const Optional& weights, int64_t min_length) {
  TPU_REQUIRE(x.rank() == 1 && min_length >= 0 && (!weights || weights->shape() == x.shape()));
  if (x.numel() == 0) return Constant(0, DType::Long, {min_length});
  CheckAll(x >= 0, "only supports 1-d non-negative integral inputs");
  int64_t bins = ReadSize(Maximum(Convert(Max(x, {0}), DType::Long) + 1, min_length));
  DType dtype = !weights                           ? DType::Long
                : weights->dtype() == DType::Float ? DType::Float
                                                   : DType::Double;
  return Tally(Convert(x, IndexDType(bins)), bins, weights, dtype);
}

// Returns the ends of `range`, or else the minimum and maximum of `x`. If the ends are equal, each
// moves out by `margin`.
Values Bounds(const Value& x, const std::optional<std::pair<double, double>>& range,
              double margin) {
  auto [from, to] = range.value_or(std::pair(0.0, 1.0));
  TPU_REQUIRE(std::isfinite(to - from) && from <= to);
  bool is_given = range || x.numel() == 0;
  Value low = is_given ? Constant(from, x.dtype()) : Min(x, AllDims(x));
  Value high = is_given ? Constant(to, x.dtype()) : Max(x, AllDims(x));
  if (!is_given) CheckAll(Maximum(Abs(low), Abs(high)) < kInfinity, "the range is not finite");
  return {Select(low < high, low, low - margin), Select(low < high, high, high + margin)};
}

// This accepts integers, as CUDA does, because mixture-of-experts models count tokens with it.
Value Histc(const Value& self, int64_t bins, double from, double to) {
  TPU_REQUIRE(bins > 0);
  Value x = IsFloat(self) ? Widen(self) : Convert(self, DType::Double);
  Values ends = Bounds(x, from == to ? std::nullopt : std::optional(std::pair(from, to)), 1);
  Value bin =
      Minimum(Convert((x - ends[0]) * bins / (ends[1] - ends[0]), IndexDType(bins)), bins - 1);
  return Tally(Select((x >= ends[0]) & (x <= ends[1]), bin, -1), bins, {}, self.dtype());
}

using MaybeRange = std::optional<std::vector<double>>;

// The last dimension of `x` holds the coordinates of a point.
Values BinEdges(const Value& x, const Dims& bins, const MaybeRange& range) {
  TPU_REQUIRE(std::ssize(bins) == x.size(-1) && (!range || range->size() == 2 * bins.size()));
  Values edges;
  for (size_t i = 0; i < bins.size(); ++i) {
    TPU_REQUIRE(bins[i] > 0);
    Values ends = Bounds(
        Widen(At(x, -1, i)),
        range ? std::optional(std::pair((*range)[2 * i], (*range)[2 * i + 1])) : std::nullopt, 0.5);
    edges.push_back(Convert(EvenlySpaced(ends[0], ends[1], bins[i] + 1), x.dtype()));
  }
  return edges;
}

Value Histogram(const Value& x, const Values& edges, const Optional& weights, bool density) {
  TPU_REQUIRE(std::ssize(edges) == x.size(-1));
  TPU_REQUIRE(!weights || (weights->dtype() == x.dtype() &&
                           weights->numel() == Product(Leading(x.shape(), 1))));
  Value position = Constant(0, DType::Int, Leading(x.shape(), 1));
  Value volume = Constant(1, x.dtype());
  for (size_t i = 0; i < edges.size(); ++i) {
    const Value& edge = edges[i];
    int64_t bins = edge.numel() - 1;
    TPU_REQUIRE(edge.rank() == 1 && bins > 0 && edge.dtype() == x.dtype());
    Value at = At(x, -1, i);
    Value bin = Minimum(InsertionPoints(edge, at, /*right=*/true), bins) - 1;
    position = Select((position >= 0) & (at >= At(edge, 0, 0)) & (at <= At(edge, 0, bins)),
                      position * bins + bin, -1);
    volume = Unsqueeze(volume, -1) * (SliceDim(edge, 0, 1, bins + 1) - SliceDim(edge, 0, 0, bins));
  }
  Value counts = Reshape(Tally(position, volume.numel(), weights, x.dtype()), volume.shape());
  return density ? counts / Sum(counts, AllDims(counts)) / volume : counts;
}

Values Histogram1D(const Value& x, const Value& edges, const Optional& weights, bool density) {
  TPU_REQUIRE(!weights || weights->shape() == x.shape());
  return {Histogram(Unsqueeze(x, -1), {edges}, weights, density), edges};
}

const Table kOps = {
    {"bincount", kInts, Bincount},
    {"histc", kReals, Histc},
    {"histogram.bins_tensor", kFloats, Histogram1D},
    {"histogram.bin_ct", kFloats,
     [](Value x, int64_t bins, MaybeRange range, Optional weights, bool density) {
       return Histogram1D(x, BinEdges(Unsqueeze(x, -1), {bins}, range)[0], weights, density);
     }},
    {"_histogramdd_bin_edges", kFloats, BinEdges},
    {"_histogramdd_from_bin_tensors", kFloats, Histogram},
    {"_histogramdd_from_bin_cts", kFloats,
     [](Value x, Dims bins, MaybeRange range, Optional weights, bool density) {
       return Histogram(x, BinEdges(x, bins, range), weights, density);
     }},
};

}  // namespace
}  // namespace torch_tpu::lower
