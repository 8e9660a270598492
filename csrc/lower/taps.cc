#include "lower/taps.h"

#include <algorithm>

#include "lower/common.h"

namespace torch_tpu::lower {
namespace {

Taps Transposed(const Taps& taps, int64_t inputs) {
  Taps transposed(inputs);
  for (int64_t output = 0; output < std::ssize(taps); ++output) {
    for (auto [source, weight] : taps[output]) transposed[source].push_back({output, weight});
  }
  return transposed;
}

// Whether each output mixes the next equal-sized block of inputs, with one weight throughout.
bool IsBlockwise(const Taps& taps, int64_t inputs) {
  int64_t next = 0;
  for (const std::vector<Tap>& row : taps) {
    if (row.empty() || row.size() != taps[0].size()) return false;
    for (auto [source, weight] : row) {
      if (source != next++ || weight != taps[0][0].weight) return false;
    }
  }
  return next == inputs;
}

Value Scaled(const Value& x, double weight) { return weight == 1 ? x : x * weight; }

bool HasIntegerRatio(const Taps& taps, int64_t inputs) {
  return IsBlockwise(taps, inputs) || IsBlockwise(Transposed(taps, inputs), std::ssize(taps));
}

Value Apply(const Value& x, int64_t dim, const Taps& taps, bool may_use_blocks) {
  int64_t inputs = x.size(dim);
  int64_t outputs = std::ssize(taps);
  Dims result = WithSize(x.shape(), dim, outputs);
  if (x.numel() == 0 || outputs == 0) return Constant(0, x.dtype(), result);
  // Integer ratios, as in global pooling or upsampling by 2, need no gather.
  may_use_blocks |= outputs == inputs || outputs == 1 || inputs == 1;
  if (may_use_blocks && IsBlockwise(taps, inputs)) {
    Dims blocks = result;
    blocks.insert(blocks.begin() + dim + 1, inputs / outputs);
    return Scaled(Sum(Reshape(x, blocks), {dim + 1}), taps[0][0].weight);
  }
  if (may_use_blocks && IsBlockwise(Transposed(taps, inputs), outputs)) {
    Value column = Unsqueeze(Scaled(x, taps[0][0].weight), dim + 1);
    return Reshape(BroadcastTo(column, WithSize(column.shape(), dim + 1, outputs / inputs)),
                   result);
  }

  size_t width = std::ranges::max(taps, {}, &std::vector<Tap>::size).size();
  std::vector<double> sources, weights;
  for (std::vector<Tap> row : taps) {
    row.resize(width, {-1, 0});
    for (auto [source, weight] : row) {
      sources.push_back(static_cast<double>(source));
      weights.push_back(weight);
    }
  }
  Dims table = {outputs, static_cast<int64_t>(width)};
  Dims lined = Join(table, Dims(x.rank() - dim - 1, 1));
  Value positions = Reshape(Vector(sources, DType::Int), table);
  Value terms = Take(x, dim, positions);
  if (IsFloat(x)) terms = terms * Reshape(Vector(weights, x.dtype()), lined);
  return Sum(Select(Reshape(positions, lined) < 0, 0, terms), {dim + 1});
}

}  // namespace

Value Resample(const Value& self, const Dims& outputs, const TapsFor& plan) {
  Value x = Widen(self);
  int64_t first = x.rank() - std::ssize(outputs);
  std::vector<Taps> taps;
  // Where only some sides divide evenly, that is chance. Each such case would be a further program.
  bool may_use_blocks = true;
  for (int64_t i = 0; i < std::ssize(outputs); ++i) {
    // The taps are a table on the host, which takes far more memory than a row of the result.
    constexpr int64_t kLongestSide = 1 << 24;
    TORCH_CHECK(std::max(x.size(first + i), outputs[i]) <= kLongestSide, "a side is longer than ",
                kLongestSide);
    taps.push_back(plan(i, x.size(first + i), outputs[i]));
    may_use_blocks &= HasIntegerRatio(taps[i], x.size(first + i));
  }
  for (int64_t i = std::ssize(outputs) - 1; i >= 0; --i)
    x = Apply(x, first + i, taps[i], may_use_blocks);
  return Convert(x, self.dtype());
}

Value ResampleBackward(const Value& grad, const Dims& inputs, const TapsFor& plan) {
  return Resample(grad, inputs, [&](int64_t i, int64_t from, int64_t to) {
    return Transposed(plan(i, to, from), to);
  });
}

}  // namespace torch_tpu::lower
