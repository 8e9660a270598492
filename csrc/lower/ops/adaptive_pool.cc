// Pooling over windows that follow from the size of the result.

#include <algorithm>

#include "lower/common.h"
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

const Table kOps = {
    {"_adaptive_avg_pool2d", kFloats, AdaptiveAveragePool<2>, Layout::kMemoryFormat},
    {"_adaptive_avg_pool3d", kFloats, AdaptiveAveragePool<3>},
    {"_adaptive_avg_pool2d_backward", kFloats, AdaptiveAveragePoolBackward<2>,
     Layout::kMemoryFormat},
    {"_adaptive_avg_pool3d_backward", kFloats, AdaptiveAveragePoolBackward<3>},
};

}  // namespace
}  // namespace torch_tpu::lower
