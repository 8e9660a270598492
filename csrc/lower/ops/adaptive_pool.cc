// Adaptive and fractional pooling, whose windows are derived from the size of the result.

#include <algorithm>

#include "lower/common.h"
#include "lower/max_pool.h"
#include "lower/taps.h"

namespace torch_tpu::lower {
namespace {

Taps AdaptiveAverage(int64_t /*i*/, int64_t inputs, int64_t outputs) {
  return Tabulate(outputs, [&](int64_t output) {
    Dims window = Range(output * inputs / outputs, ((output + 1) * inputs + outputs - 1) / outputs);
    std::vector<Tap> row;
    for (int64_t source : window) row.push_back({source, 1.0 / static_cast<double>(window.size())});
    return row;
  });
}

template <int64_t kCount>
Value AdaptiveAveragePool(const Value& x, const Dims& outputs) {
  TPU_REQUIRE(std::ssize(outputs) == kCount && (x.rank() == kCount + 1 || x.rank() == kCount + 2));
  TPU_REQUIRE(Product(Trailing(x.shape(), kCount)) > 0 && std::ranges::min(outputs) >= 0);
  return Resample(x, outputs, AdaptiveAverage);
}

template <int64_t kCount>
Value AdaptiveAveragePoolBackward(const Value& grad, const Value& x) {
  return ResampleBackward(grad, Trailing(x.shape(), kCount), AdaptiveAverage);
}

// Returns the maximum of each window and its position, reducing one spatial dimension at a time.
// `windows(x, i)` replaces spatial dimension `i` by two: the outputs, and each output's window.
Values MaxOverWindows(const Value& x, int64_t count,
                      const std::function<Value(const Value&, int64_t i)>& windows) {
  TPU_REQUIRE((x.rank() == count + 1 || x.rank() == count + 2) &&
              Product(Trailing(x.shape(), count + 1)) > 0);
  Values best = {x, PlanePositions(x, count)};
  for (int64_t i = count - 1; i >= 0; --i) {
    best =
        Reduce({windows(best[0], i), windows(best[1], i)}, {Lowest(x.dtype()), Highest(DType::Int)},
               {x.rank() - count + i + 1}, KeepMaximum);
  }
  return best;
}

Values AdaptiveMaxPool(const Value& self, const Dims& outputs) {
  // Where only some sides divide evenly, that is chance. Each such case would be a further program.
  bool all_divide = std::ranges::equal(
      Trailing(self.shape(), std::ssize(outputs)), outputs,
      [](int64_t side, int64_t count) { return count > 0 && side % count == 0; });
  return MaxOverWindows(self, std::ssize(outputs), [&](const Value& x, int64_t i) {
    int64_t dim = x.rank() - std::ssize(outputs) + i;
    if (all_divide || outputs[i] == 1) {
      Dims blocks = WithSize(x.shape(), dim, x.size(dim) / outputs[i]);
      blocks.insert(blocks.begin() + dim, outputs[i]);
      return Reshape(x, blocks);
    }
    // The windows differ in length, so a short one is filled by repeating its last element.
    Dims table = {outputs[i], x.size(dim) / outputs[i] + 2};
    Value output = Iota(table, 0, IndexDType((x.size(dim) + 1) * outputs[i]));
    Value last = ((output + 1) * x.size(dim) - 1) / outputs[i];
    return Take(x, dim,
                Minimum(output * x.size(dim) / outputs[i] + Iota(table, 1, output.dtype()), last));
  });
}

Values FractionalMaxPool(const Value& self, const Dims& sizes, const Dims& outputs,
                         const Value& samples) {
  int64_t count = std::ssize(sizes);
  Dims planes = Leading(self.shape(), count);
  TPU_REQUIRE(samples.rank() == 3 && samples.size(2) == count && samples.dtype() == self.dtype());
  return MaxOverWindows(self, count, [&](const Value& x, int64_t i) {
    int64_t dim = x.rank() - count + i;
    int64_t slack = x.size(dim) - sizes[i];
    TPU_REQUIRE(outputs[i] - 1 <= slack);
    // In two dimensions PyTorch orders the samples as (width, height), the reverse of the sizes.
    Value sample =
        At(SliceDim(samples, 0, 0, Product(planes) / planes.back()), 2, count == 2 ? 1 - i : i);
    sample = Reshape(sample, Join(planes, Dims(count, 1)));
    Value step =
        Constant(static_cast<double>(slack) / std::max<int64_t>(outputs[i] - 1, 1), sample.dtype());
    Value output = Iota(WithSize(x.shape(), dim, outputs[i]), dim);
    Value start = Convert((Convert(output, sample.dtype()) + sample) * step, DType::Int) -
                  Convert(sample * step, DType::Int);
    start = Select(output < outputs[i] - 1, start, slack);
    Values elements;
    for (int64_t offset = 0; offset < sizes[i]; ++offset)
      elements.push_back(TakeAlong(x, dim, start + offset));
    return Stack(elements, dim + 1);
  });
}

template <int64_t kCount>
Value AdaptiveMaxPoolBackward(const Value& grad, const Value& x, const Value& positions) {
  return SpreadToPositions(grad, positions, x.shape(), kCount);
}

Value FractionalMaxPoolBackward(const Value& grad, const Value& x, const Dims& sizes,
                                Unused /*outputs*/, const Value& positions) {
  return SpreadToPositions(grad, positions, x.shape(), std::ssize(sizes));
}

const Table kOps = {
    {"_adaptive_avg_pool2d", kFloats, AdaptiveAveragePool<2>, {.strides = Strides::kMemoryFormat}},
    {"_adaptive_avg_pool3d", kFloats, AdaptiveAveragePool<3>},
    {"_adaptive_avg_pool2d_backward",
     kFloats,
     AdaptiveAveragePoolBackward<2>,
     {.strides = Strides::kMemoryFormat}},
    {"_adaptive_avg_pool3d_backward", kFloats, AdaptiveAveragePoolBackward<3>},
    {"adaptive_max_pool2d adaptive_max_pool3d", kFloats, AdaptiveMaxPool},
    {"adaptive_max_pool2d_backward", kFloats, AdaptiveMaxPoolBackward<2>},
    {"adaptive_max_pool3d_backward", kFloats, AdaptiveMaxPoolBackward<3>},
    {"fractional_max_pool2d fractional_max_pool3d", kFloats, FractionalMaxPool},
    {"fractional_max_pool2d_backward fractional_max_pool3d_backward", kFloats,
     FractionalMaxPoolBackward},
};

}  // namespace
}  // namespace torch_tpu::lower
