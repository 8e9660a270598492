// Padding. Amounts come in pairs, starting from the last dimension, and negative ones crop.

#include "lower/common.h"

namespace torch_tpu::lower {
namespace {

Value ConstantPad(const Value& x, const Dims& pads, const RuntimeScalar& value) {
  TPU_REQUIRE(pads.size() % 2 == 0 && std::ssize(pads) <= 2 * x.rank());
  Dims low(x.rank(), 0);
  Dims high(x.rank(), 0);
  for (size_t i = 0; i < pads.size() / 2; ++i) {
    size_t dim = x.rank() - 1 - i;
    low[dim] = pads[2 * i];
    high[dim] = pads[2 * i + 1];
    TPU_REQUIRE(x.shape()[dim] + std::min<int64_t>(low[dim], 0) + std::min<int64_t>(high[dim], 0) >=
                0);
  }
  return Pad(x, Convert(value, x.dtype(), Overflow::kRaise), low, high);
}

enum class Edge : bool { kReflect, kReplicate };

// The padding at both ends of one dimension, split into non-negative amounts to add and to crop.
struct Margins {
  Margins(const Value& x, const Dims& pads, size_t pair)
      : dim(x.rank() - 1 - pair),
        size(x.size(dim)),
        low(std::max<int64_t>(pads[2 * pair], 0)),
        high(std::max<int64_t>(pads[2 * pair + 1], 0)),
        low_crop(low - pads[2 * pair]),
        high_crop(high - pads[2 * pair + 1]) {}

  int64_t dim, size, low, high, low_crop, high_crop;
};

// Returns the `count` elements of padding that go before the start of `x`.
Value Margin(Edge edge, const Value& x, int64_t dim, int64_t count) {
  if (edge == Edge::kReflect) return Reverse(SliceDim(x, dim, 1, count + 1), {dim});
  return BroadcastTo(SliceDim(x, dim, 0, 1), WithSize(x.shape(), dim, count));
}

// The backward of Margin: returns what a margin's gradient adds to the `size` input elements.
Value FoldMargin(Edge edge, const Value& grad, int64_t dim, int64_t size) {
  if (edge == Edge::kReplicate)
    return PadDim(Sum(grad, {dim}, kKeepDims), ZeroOf(grad), dim, 0, size - 1);
  return PadDim(Reverse(grad, {dim}), ZeroOf(grad), dim, 1, size - 1 - grad.size(dim));
}

template <Edge kEdge>
Value EdgePad(Value x, const Dims& pads) {
  for (size_t pair = 0; pair < pads.size() / 2; ++pair) {
    auto [dim, size, low, high, low_crop, high_crop] = Margins(x, pads, pair);
    Value after = Reverse(Margin(kEdge, Reverse(x, {dim}), dim, high), {dim});
    x = Concat({Margin(kEdge, x, dim, low), x, after}, dim);
    x = SliceDim(x, dim, low_crop, x.size(dim) - high_crop);
  }
  return x;
}

template <Edge kEdge>
Value EdgePadBackward(const Value& output_grad, const Value& x, const Dims& pads) {
  Value grad = Widen(output_grad);
  for (size_t pair = 0; pair < pads.size() / 2; ++pair) {
    auto [dim, size, low, high, low_crop, high_crop] = Margins(x, pads, pair);
    grad = PadDim(grad, ZeroOf(grad), dim, low_crop, high_crop);
    Value after = Reverse(SliceDim(grad, dim, low + size, low + size + high), {dim});
    grad = SliceDim(grad, dim, low, low + size) +
           FoldMargin(kEdge, SliceDim(grad, dim, 0, low), dim, size) +
           Reverse(FoldMargin(kEdge, after, dim, size), {dim});
  }
  return Convert(grad, x.dtype());
}

// reflection_pad2d has no C++ meta function, unlike its siblings, so it checks its own input.
Value Reflect2D(const Value& x, const Dims& pads) {
  TPU_REQUIRE(pads.size() == 4 && (x.rank() == 3 || x.rank() == 4) &&
              Product(Trailing(x.shape(), 3)) > 0);
  return EdgePad<Edge::kReflect>(x, pads);
}

const Table kOps = {
    {"constant_pad_nd", kStorable, ConstantPad, {.strides = Strides::kMemoryFormat}},
    {"reflection_pad1d reflection_pad3d", kNumbers, EdgePad<Edge::kReflect>},
    {"reflection_pad2d", kNumbers, Reflect2D, {.strides = Strides::kMemoryFormat}},
    {"replication_pad1d replication_pad2d replication_pad3d", kNumbers, EdgePad<Edge::kReplicate>},
    {"reflection_pad1d_backward reflection_pad2d_backward reflection_pad3d_backward",
     kInexact,
     EdgePadBackward<Edge::kReflect>,
     {.strides = Strides::kMemoryFormat}},
    {"replication_pad1d_backward replication_pad2d_backward replication_pad3d_backward",
     kInexact,
     EdgePadBackward<Edge::kReplicate>,
     {.strides = Strides::kMemoryFormat}},
};

}  // namespace
}  // namespace torch_tpu::lower
