// Pooling over fixed windows, in two or three dimensions.

#include "lower/max_pool.h"

namespace torch_tpu::lower {
namespace {

// Returns a pooling window whose high padding is just what the last position needs. With
// `ceil_mode`, that can be more than the caller asked for.
Window PoolWindow(const Value& x, int64_t count, const Dims& size, const Dims& stride,
                  const Dims& padding, const Dims& dilation, bool ceil_mode) {
  TPU_REQUIRE(x.rank() == count + 1 || x.rank() == count + 2);
  TPU_REQUIRE(Product(Trailing(x.shape(), count + 1)) > 0);
  Dims pads = PerDim(padding, count);
  Window window{PerDim(size, count), PerDim(stride.empty() ? size : stride, count),
                PerDim(dilation, count), pads, pads};
  for (int64_t i = 0; i < count; ++i) {
    TPU_REQUIRE(window.sizes[i] > 0 && pads[i] >= 0 && pads[i] <= window.sizes[i] / 2);
    int64_t extent = x.size(i - count);
    if (ceil_mode) window.high[i] += window.strides[i] - 1;
    int64_t positions = window.Positions(i, extent);
    if (ceil_mode && (positions - 1) * window.strides[i] >= extent + pads[i]) --positions;
    TPU_REQUIRE(positions > 0);
    int64_t reach =
        (positions - 1) * window.strides[i] + (window.sizes[i] - 1) * window.dilations[i];
    window.high[i] = std::max<int64_t>(reach + 1 - extent - pads[i], 0);
  }
  return window;
}

template <int64_t kCount>
Values MaxPool(const Value& x, const Dims& size, const Dims& stride, const Dims& padding,
               const Dims& dilation, bool ceil_mode) {
  Window window = PoolWindow(x, kCount, size, stride, padding, dilation, ceil_mode);
  Value positions = PlanePositions(x, kCount);
  Value nowhere = Highest(DType::Int);
  Values found = ReduceWindow({x, positions}, {Lowest(x.dtype()), nowhere}, window, KeepMaximum);
  // The values get a reduction of their own, so that XLA can drop the slower one above if nobody
  // reads the positions.
  return {ReduceWindow(x, Lowest(x.dtype()), window, Maximum), Convert(found[1], DType::Long)};
}

template <int64_t kCount>
Value MaxPoolBackward(const Value& grad, const Value& x, const Dims& size, const Dims& stride,
                      const Dims& padding, const Dims& dilation, bool ceil_mode,
                      const Value& positions) {
  Window window = PoolWindow(x, kCount, size, stride, padding, dilation, ceil_mode);
  // XLA's select_and_scatter supports no dilation, and on a TPU no float64. Its window is a
  // constant too, while that of a pooling over the whole length changes with the batch.
  bool is_global = Product(Trailing(grad.shape(), kCount)) == 1;
  if (Product(window.dilations) > 1 || x.dtype() == DType::Double || is_global) {
    return SpreadToPositions(grad, positions, x.shape(), kCount);
  }
  return Convert(SelectAndScatter(Widen(x), Widen(grad), window, StaysMaximum), x.dtype());
}

// What each window's sum is divided by.
Value Divisors(const Value& x, const Window& window, const Dims& outputs, bool count_padding,
               std::optional<int64_t> divisor) {
  Value all = Constant(divisor.value_or(1), x.dtype());
  int64_t count = std::ssize(outputs);
  for (int64_t i = 0; !divisor && i < count; ++i) {
    int64_t margin = count_padding ? window.low[i] : 0;
    Value start = Iota({outputs[i]}, 0) * window.strides[i] - window.low[i];
    Value end = Minimum(start + window.sizes[i], x.size(i - count) + margin);
    all = all * Along(Convert(end - Maximum(start, -margin), x.dtype()), i, count);
  }
  return all;
}

template <int64_t kCount>
Value AveragePool(const Value& self, const Dims& size, const Dims& stride, const Dims& padding,
                  bool ceil_mode, bool count_padding, std::optional<int64_t> divisor) {
  Value x = Widen(self);
  Window window = PoolWindow(x, kCount, size, stride, padding, {1}, ceil_mode);
  Value sums = ReduceWindow(x, ZeroOf(x), window, std::plus<>());
  return sums / Divisors(x, window, Trailing(sums.shape(), kCount), count_padding, divisor);
}

template <int64_t kCount>
Value AveragePoolBackward(const Value& grad, const Value& self, const Dims& size,
                          const Dims& stride, const Dims& padding, bool ceil_mode,
                          bool count_padding, std::optional<int64_t> divisor) {
  Value x = Widen(self);
  Window window = PoolWindow(x, kCount, size, stride, padding, {1}, ceil_mode);
  Value shares =
      Widen(grad) / Divisors(x, window, Trailing(grad.shape(), kCount), count_padding, divisor);

  // Put each window's share of the gradient where that window ends. A sliding sum then gives each
  // input the shares of all windows that contain it.
  Window full = window.Widened(x.rank());
  Dims low, high, gaps;
  for (int64_t i = 0; i < x.rank(); ++i) {
    low.push_back(full.sizes[i] - 1 - full.low[i]);
    high.push_back(x.size(i) + full.low[i] - (grad.size(i) - 1) * full.strides[i] - 1);
    gaps.push_back(full.strides[i] - 1);
  }
  Dims ones(kCount, 1);
  Dims zeros(kCount, 0);
  return ReduceWindow(Pad(shares, ZeroOf(x), low, high, gaps), ZeroOf(x),
                      {window.sizes, ones, ones, zeros, zeros}, std::plus<>());
}

template <int64_t kCount>
Value MaxUnpool(const Value& x, const Value& positions, const Dims& sizes) {
  TPU_REQUIRE(std::ssize(sizes) == kCount && (x.rank() == kCount + 1 || x.rank() == kCount + 2));
  TPU_REQUIRE(positions.type == Type({x.shape(), DType::Long}) &&
              Product(Trailing(x.shape(), x.rank() - 1)) > 0);
  CheckRange(positions, 0, Product(sizes) - 1, "Found an invalid max index: {}");
  return SpreadToPositions(x, positions, Join(Leading(x.shape(), kCount), sizes), kCount,
                           Overwrite);
}

const Table kOps = {
    {"max_pool2d_with_indices", kReals, MaxPool<2>},
    {"max_pool3d_with_indices", kReals, MaxPool<3>, {.strides = Strides::kMemoryFormat}},
    {"max_pool2d_with_indices_backward", kFloats, MaxPoolBackward<2>},
    {"max_pool3d_with_indices_backward",
     kFloats,
     MaxPoolBackward<3>,
     {.strides = Strides::kMemoryFormat}},
    {"avg_pool2d", kReals, AveragePool<2>},
    {"avg_pool3d", kReals, AveragePool<3>},
    {"avg_pool2d_backward", kFloats, AveragePoolBackward<2>},
    {"avg_pool3d_backward", kFloats, AveragePoolBackward<3>},
    {"max_unpool2d", kFloats, MaxUnpool<2>, {.strides = Strides::kMemoryFormat}},
    {"max_unpool3d", kFloats, MaxUnpool<3>},
};

}  // namespace
}  // namespace torch_tpu::lower
