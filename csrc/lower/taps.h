#pragma once

#include "lower/op.h"

// Interpolation, adaptive averages and edge padding are linear, and work on one dimension after
// another. So each is a table of taps, and its gradient is that table transposed.
namespace torch_tpu::lower {

struct Tap {
  int64_t source;
  double weight;
};
// For each output position, the input positions that it mixes.
using Taps = std::vector<std::vector<Tap>>;
// Gives the taps for spatial dimension `i`.
using Plan = std::function<Taps(int64_t i, int64_t inputs, int64_t outputs)>;

template <typename Row>
Taps Tabulate(int64_t outputs, const Row& row) {
  Taps taps;
  for (int64_t output = 0; output < outputs; ++output) taps.push_back(row(output));
  return taps;
}

// Gives the last dimensions these new sizes.
Value Resample(const Value& self, const Dims& outputs, const Plan& plan);
Value ResampleBackward(const Value& grad, const Dims& inputs, const Plan& plan);

}  // namespace torch_tpu::lower
