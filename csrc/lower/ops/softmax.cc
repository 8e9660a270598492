// Softmax and its relatives.

#include "lower/common.h"

namespace torch_tpu::lower {
namespace {

// Subtracting the maximum keeps exp from overflowing.
Value Shifted(const Value& x, const Dims& dims) { return x - Max(x, dims, kKeepDims); }

Value Softmax(const Value& x, int64_t dim) {
  Dims dims = ReducedDims(x, Dims{dim});
  Value exps = Exp(Shifted(Widen(x), dims));
  return exps / Sum(exps, dims, kKeepDims);
}

Value LogSoftmax(const Value& x, int64_t dim) {
  Dims dims = ReducedDims(x, Dims{dim});
  Value shifted = Shifted(Widen(x), dims);
  return shifted - Log(Sum(Exp(shifted), dims, kKeepDims));
}

// Gives zeros for a row that is masked out entirely.
Value SafeSoftmax(const Value& self, int64_t dim, std::optional<DType> dtype) {
  Value x = Convert(self, dtype.value_or(self.dtype()));
  RequireDType(x.dtype(), kFloats);
  Value is_masked = Equal(Max(x, ReducedDims(x, Dims{dim}), kKeepDims), -kInfinity);
  return Convert(Select(is_masked, 0, Softmax(x, dim)), x.dtype());
}

Value SoftmaxBackward(const Value& grad, const Value& y, int64_t dim) {
  Value weighted = Widen(grad) * Widen(y);
  return weighted - Widen(y) * Sum(weighted, ReducedDims(y, Dims{dim}), kKeepDims);
}

Value LogSoftmaxBackward(const Value& grad, const Value& y, int64_t dim) {
  return Widen(grad) - Exp(Widen(y)) * Sum(Widen(grad), ReducedDims(y, Dims{dim}), kKeepDims);
}

// The mask is true where `x` is left out. A mask of type 1 is a key padding mask, [batch, key], for
// attention scores.
Value MaskedSoftmax(const Value& x, Value mask, std::optional<int64_t> dim,
                    std::optional<int64_t> mask_type) {
  if (mask_type == 1 && mask.rank() == 2 && x.rank() == 4)
    mask = BroadcastInDim(mask, x.shape(), {0, 3});
  return Convert(Softmax(Select(BroadcastTo(mask, x.shape()), -kInfinity, x), dim.value_or(-1)),
                 x.dtype());
}

const Table kOps = {
    {"_softmax", kFloats, Softmax},
    {"_log_softmax", kFloats, LogSoftmax},
    {"_safe_softmax", kAll, SafeSoftmax},
    {"_softmax_backward_data", kFloats, SoftmaxBackward},
    {"_log_softmax_backward_data", kFloats, LogSoftmaxBackward},
    {"_masked_softmax", kFloats, MaskedSoftmax},
};

}  // namespace
}  // namespace torch_tpu::lower
