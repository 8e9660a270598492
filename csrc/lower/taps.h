#pragma once

#include "lower/op.h"

// Interpolation, adaptive average pooling and edge padding are linear, and work on one dimension at
// a time. So each is a table of taps, where a tap is an input position and its weight. The gradient
// is the same table transposed.
namespace torch_tpu::lower {

struct Tap {
  int64_t source;
  double weight;
};
// For each output position, the input positions that it mixes.
using Taps = std::vector<std::vector<Tap>>;
// Returns the taps that resize spatial dimension `i` from `inputs` to `outputs` elements.
using TapsFor = std::function<Taps(int64_t i, int64_t inputs, int64_t outputs)>;

template <typename Row>
Taps Tabulate(int64_t outputs, const Row& row) {
  Taps taps;
  for (int64_t output = 0; output < outputs; ++output) taps.push_back(row(output));
  return taps;
}

// Resamples the last dimensions of `self` to the sizes in `outputs`.
Value Resample(const Value& self, const Dims& outputs, const TapsFor& plan);
Value ResampleBackward(const Value& grad, const Dims& inputs, const TapsFor& plan);

}  // namespace torch_tpu::lower
