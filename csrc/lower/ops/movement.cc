// Ops that copy, join or rearrange elements.

#include "lower/common.h"

namespace torch_tpu::lower {
namespace {

Value Assign(const Value& self, const Value& source) {
  return BroadcastTo(Convert(source, self.dtype()), self.shape());
}

Value Cat(const Values& tensors, int64_t dim) {
  Values parts;
  for (const Value& tensor : tensors) {
    if (tensor.numel() > 0) parts.push_back(Convert(tensor, ResultType().dtype));
  }
  return Concat(parts, dim);
}

// One group of a long `cat`. Without the barrier, XLA would merge the groups again.
Value JoinInto(const Value& self, const Values& parts, int64_t dim) {
  return OptimizationBarrier(Concat(Narrowed(parts, self.dtype()), dim));
}

Value Flip(const Value& x, const Dims& dims) {
  return dims.empty() ? x : Reverse(x, ReducedDims(x, dims));
}

Value Roll(Value x, const Dims& shifts, const Dims& dims) {
  if (dims.empty() && shifts.size() == 1) return Reshape(Roll(Flatten(x), shifts, {0}), x.shape());
  TPU_REQUIRE(!shifts.empty() && shifts.size() == dims.size());
  for (size_t i = 0; i < dims.size() && x.numel() > 0; ++i) {
    int64_t dim = WrapDim(dims[i], x.rank());
    int64_t size = x.size(dim);
    int64_t shift = (shifts[i] % size + size) % size;
    if (shift == 0) continue;
    // No shape depends on the shift, so a shift that changes becomes a runtime scalar.
    auto moved = [&](int64_t by) { return PadDim(x, ZeroOf(x), dim, by, -by); };
    x = Select(Iota(x.shape(), dim) < shift, moved(shift - size), moved(shift));
  }
  return x;
}

Value Repeat(const Value& x, const Dims& repeats) {
  TPU_REQUIRE(std::ssize(repeats) >= x.rank());
  Dims shape = Join(Dims(repeats.size() - x.rank(), 1), x.shape());
  Dims spaced, tiled, result;
  for (size_t i = 0; i < repeats.size(); ++i) {
    spaced.insert(spaced.end(), {1, shape[i]});
    tiled.insert(tiled.end(), {repeats[i], shape[i]});
    result.push_back(repeats[i] * shape[i]);
  }
  return Reshape(BroadcastTo(Reshape(x, spaced), tiled), result);
}

Value SliceBackward(const Value& grad, const Dims& shape, int64_t dim, int64_t start,
                    Unused /*end*/, int64_t step) {
  if (grad.numel() == 0) return Constant(0, grad.dtype(), shape);
  int64_t size = shape.at(WrapDim(dim, grad.rank()));
  start = std::max<int64_t>(start < 0 ? start + size : start, 0);
  Dims zeros(grad.rank(), 0);
  return Pad(grad, ZeroOf(grad), WithSize(zeros, dim, start),
             WithSize(zeros, dim, size - start - (grad.size(dim) - 1) * step - 1),
             WithSize(zeros, dim, step - 1));
}

Value UnfoldBackward(const Value& grad, const Dims& shape, int64_t dim, int64_t size,
                     int64_t step) {
  if (shape.empty()) return Sum(grad, AllDims(grad));
  dim = WrapDim(dim, std::ssize(shape));
  Dims windows = {grad.size(dim), size};
  Value updates = MoveDim(MoveDim(grad, dim, 0), -1, 1);
  return Scatter(Constant(0, grad.dtype(), shape), {dim},
                 {Iota(windows, 0) * step + Iota(windows, 1)}, updates, std::plus<>());
}

// How far each element of the last two dimensions lies above the main diagonal.
Value Diagonals(const Value& x) {
  Dims plane = Trailing(x.shape(), 2);
  return Iota(plane, 1) - Iota(plane, 0);
}

int64_t WithinPlane(const Value& x, int64_t diagonal) {
  return std::clamp(diagonal, -x.size(-2), x.size(-1));
}

Value Trace(const Value& self) {
  TPU_REQUIRE(self.rank() == 2);
  Value x = IsInteger(self) ? Convert(self, DType::Long) : self;
  return Convert(Sum(Select(Equal(Diagonals(x), 0), Widen(x), 0), {0, 1}), x.dtype());
}

const Table kOps = {
    {"assign_(Tensor(a!) self, Tensor source) -> Tensor(a!)",
     kStorable,
     Assign,
     {.takes_complex32 = true}},
    {"cat", kStorable, Cat, {.forbids_overlap = true, .casts_out = true, .joins_list = true}},
    {"join_(Tensor(a!) self, Tensor[] parts, int dim) -> Tensor(a!)", kStorable, JoinInto},
    {"flip", kStorable, Flip, {.strides = Strides::kLikeFirst}},
    {"roll", kStorable, Roll, {.strides = Strides::kMemoryFormat}},
    {"repeat", kStorable, Repeat},
    {"slice_backward", kStorable, SliceBackward},
    {"unfold_backward", kAll, UnfoldBackward},
    {"tril", kStorable,
     [](Value x, int64_t k) { return Select(Diagonals(x) <= WithinPlane(x, k), x, 0); }},
    {"triu", kStorable,
     [](Value x, int64_t k) { return Select(Diagonals(x) >= WithinPlane(x, k), x, 0); }},
    {"trace", kNumbers, Trace},
};

}  // namespace
}  // namespace torch_tpu::lower
