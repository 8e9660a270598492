// Convolutions in any number of dimensions, and their gradients.

#include <algorithm>

#include "lower/common.h"

namespace torch_tpu::lower {
namespace {

constexpr ConvDims kUsual = {0, 1};
constexpr ConvDims kSwapped = {1, 0};

// For 16-bit floats the result is float32, so that a bias can be added before rounding.
Value ConvolveWide(const Value& x, const Value& kernel, const Convolution& convolution) {
  return Convolve(x, kernel, convolution, WideDType(x.dtype()), PrecisionFor(x.dtype()));
}

// Computes a 3-D convolution as a 2-D one. The depth of the result is folded into the batch, and
// the depth of the window into the input features.
Value ConvolveSlices(const Value& x, const Value& kernel, const Convolution& convolution) {
  const Window& window = convolution.window;
  auto usual = [](const Value& v, const ConvDims& dims) { return MoveDim(v, dims.batch, 0); };
  auto of_depth = [](int64_t amount) { return Dims{0, 0, amount, 0, 0}; };
  Value volume = Pad(usual(x, convolution.input), ZeroOf(x), of_depth(window.low[0]),
                     of_depth(window.high[0]), of_depth(convolution.input_dilations[0] - 1));
  int64_t reach = (window.sizes[0] - 1) * window.dilations[0];
  Values taps;
  for (int64_t start = 0; start <= reach; start += window.dilations[0]) {
    taps.push_back(SliceDim(volume, 2, start, volume.size(2) - reach + start, window.strides[0]));
  }
  Value images = MoveDim(Concat(taps, 1), 2, 1);
  Value filters = MoveDim(usual(kernel, convolution.kernel), 2, 1);
  Dims batch = Leading(images.shape(), 3);

  auto plane = [](const Dims& dims) { return Trailing(dims, 2); };
  Window flat{plane(window.sizes), plane(window.strides), plane(window.dilations),
              plane(window.low), plane(window.high)};
  Value y = ConvolveWide(
      Reshape(images, Join({Product(batch)}, Trailing(images.shape(), 3))),
      Reshape(filters, Join({filters.size(0), images.size(2)}, plane(filters.shape()))),
      {kUsual, kUsual, kUsual, flat, plane(convolution.input_dilations)});
  y = MoveDim(Reshape(y, Join(batch, Trailing(y.shape(), 3))), 1, 2);
  return MoveDim(y, 0, convolution.output.batch);
}

Value ConvolveAny(const Value& x, const Value& kernel, const Convolution& convolution) {
  // With fewer input features than this, the TPU compiler takes minutes on a small 3-D convolution.
  constexpr int64_t kFewFeatures = 8;
  bool is_thin = x.rank() == 5 && kernel.rank() == 5 && x.numel() > 0 &&
                 x.size(convolution.input.feature) < kFewFeatures &&
                 convolution.feature_groups * convolution.batch_groups == 1;
  return is_thin ? ConvolveSlices(x, kernel, convolution) : ConvolveWide(x, kernel, convolution);
}

// Returns the half-open range of i in [0, count) for which i * step is within [low, high].
std::pair<int64_t, int64_t> PointsWithin(int64_t count, int64_t step, int64_t low, int64_t high) {
  return {(std::max<int64_t>(low, 0) + step - 1) / step,
          high < 0 ? 0 : std::min(count, high / step + 1)};
}

// Convolves, but skips the kernel taps and the results that overlap only padding. When a deep layer
// gets a small image or has a wide dilation, those are most of its weights and of their gradient.
Value Run(const Value& x, Value kernel, Convolution convolution) {
  int64_t rank = x.rank();
  TPU_REQUIRE(kernel.rank() == rank);
  Window& window = convolution.window;
  Dims zeros_before(rank), zeros_after(rank);
  for (int64_t i = 0; i < rank - 2; ++i) {
    int64_t extent = (x.size(2 + i) - 1) * convolution.input_dilations[i] + 1;
    int64_t taps = window.sizes[i], results = window.Positions(i, extent);
    int64_t dilation = window.dilations[i], stride = window.strides[i];
    int64_t start = window.low[i], last = start + extent - 1;
    auto [first_tap, tap_end] = PointsWithin(taps, dilation, start - (results - 1) * stride, last);
    auto [first, end] = PointsWithin(results, stride, start - (taps - 1) * dilation, last);
    if (first_tap >= tap_end || first >= end) continue;

    kernel = SliceDim(kernel, 2 + i, first_tap, tap_end);
    window.sizes[i] = tap_end - first_tap;
    zeros_before[2 + i] = first;
    zeros_after[2 + i] = results - end;
    window.low[i] -= first_tap * dilation + first * stride;
    window.high[i] -= (taps - tap_end) * dilation + (results - end) * stride;
  }
  Value y = ConvolveAny(x, kernel, convolution);
  return Pad(y, ZeroOf(y), zeros_before, zeros_after);
}

struct Conv {
  Conv(const Value& weight, const Dims& stride, const Dims& padding, const Dims& dilation,
       int64_t groups)
      : count(weight.rank() - 2),
        sizes(Trailing(weight.shape(), count)),
        strides(PerDim(stride, count)),
        paddings(PerDim(padding, count)),
        dilations(PerDim(dilation, count)),
        ones(count, 1),
        groups(groups) {
    TPU_REQUIRE(count >= 1 && groups > 0 && weight.size(0) % groups == 0 && weight.numel() > 0);
    TPU_REQUIRE(std::ranges::min(paddings) >= 0 && std::ranges::min(Join(strides, dilations)) > 0);
  }

  int64_t Reach(int64_t i) const { return (sizes[i] - 1) * dilations[i]; }

  Value Forward(const Value& x, const Value& weight) const {
    Window window{sizes, strides, dilations, paddings, paddings};
    return Run(x, weight, {kUsual, kUsual, kUsual, window, ones, groups});
  }

  // The gradient of the input. This is also the forward pass of a transposed convolution.
  Value InputGradient(const Value& grad, const Value& weight, const Dims& extents) const {
    Window window{sizes, ones, dilations};
    for (int64_t i = 0; i < count; ++i) {
      window.low.push_back(Reach(i) - paddings[i]);
      window.high.push_back(extents[i] + paddings[i] - (grad.size(2 + i) - 1) * strides[i] - 1);
    }
    // Rearrange the weight from [group x out, in] to [out, group x in].
    int64_t outputs = weight.size(0) / groups;
    Value kernel = MoveDim(Reshape(weight, Join({groups, outputs, weight.size(1)}, sizes)), 0, 1);
    kernel = Reshape(kernel, Join({outputs, groups * weight.size(1)}, sizes));
    return Run(grad, Reverse(kernel, Range(2, 2 + count)),
               {kUsual, kSwapped, kUsual, window, strides, groups});
  }

  Value WeightGradient(const Value& x, const Value& grad) const {
    Window window{Trailing(grad.shape(), count), dilations, strides, paddings};
    for (int64_t i = 0; i < count; ++i) {
      int64_t needed = Reach(i) + (window.sizes[i] - 1) * strides[i] + 1;
      window.high.push_back(needed - x.size(2 + i) - paddings[i]);
    }
    return Run(x, grad, {kSwapped, kSwapped, kSwapped, window, ones, 1, groups});
  }

  int64_t count;
  Dims sizes, strides, paddings, dilations, ones;
  int64_t groups;
};

Dims TransposedExtents(const Conv& conv, const Value& x, const Dims& output_padding) {
  Dims extents = PerDim(output_padding, conv.count);
  for (int64_t i = 0; i < conv.count; ++i) {
    TPU_REQUIRE(extents[i] >= 0 && extents[i] < std::max(conv.strides[i], conv.dilations[i]));
    extents[i] += (x.size(2 + i) - 1) * conv.strides[i] - 2 * conv.paddings[i] + conv.Reach(i) + 1;
  }
  return extents;
}

Value ConvolutionForward(const Value& x, const Value& weight, const Optional& bias,
                         const Dims& stride, const Dims& padding, const Dims& dilation,
                         bool transposed, const Dims& output_padding, int64_t groups) {
  Conv conv(weight, stride, padding, dilation, groups);
  Value y = transposed ? conv.InputGradient(x, weight, TransposedExtents(conv, x, output_padding))
                       : conv.Forward(x, weight);
  TPU_REQUIRE(Product(Trailing(y.shape(), conv.count)) > 0);
  TPU_REQUIRE(!bias || bias->type == Type({{y.size(1)}, x.dtype()}));
  return Convert(bias ? y + Along(Widen(*bias), 1, y.rank()) : y, x.dtype());
}

Values ConvolutionBackward(const Value& grad, const Value& x, const Value& weight,
                           Unused /*bias_sizes*/, const Dims& stride, const Dims& padding,
                           const Dims& dilation, bool transposed, Unused /*output_padding*/,
                           int64_t groups, const Dims& wanted) {
  Conv conv(weight, stride, padding, dilation, groups);
  Values grads(3);
  if (wanted[0]) {
    grads[0] = transposed ? Slice(conv.Forward(grad, weight), Dims(x.rank(), 0), x.shape(),
                                  Dims(x.rank(), 1))
                          : conv.InputGradient(grad, weight, Trailing(x.shape(), conv.count));
  }
  if (wanted[1])
    grads[1] = transposed ? conv.WeightGradient(grad, x) : conv.WeightGradient(x, grad);
  if (wanted[2]) grads[2] = Sum(Widen(grad), OtherDims({1}, grad.rank()));
  return Narrowed(grads, grad.dtype());
}

const Table kOps = {
    // `convolution` calls `_convolution`, which is also the op that torch.jit.trace records.
    {"_convolution", kFloats, ConvolutionForward, {.strides = Strides::kMemoryFormat}},
    {"convolution_backward", kFloats, ConvolutionBackward, {.strides = Strides::kMemoryFormat}},
};

}  // namespace
}  // namespace torch_tpu::lower
