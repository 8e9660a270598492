// Matrix products.

#include "lower/common.h"

namespace torch_tpu::lower {
namespace {

// Returns beta * x + alpha * product. If beta is zero, x is ignored, even where it is NaN.
Value ScaleAndAdd(const Value& x, const Value& product, const Factor& beta, const Factor& alpha) {
  TPU_REQUIRE(WideDType(x.dtype()) == product.dtype());
  Value scaled = beta.Times(Widen(x));
  if (beta.defined()) scaled = Select(Equal(Convert(beta, product.dtype()), 0), 0, scaled);
  return alpha.Times(product) + BroadcastTo(scaled, product.shape());
}

Value AddMatmul(const Value& x, const Value& a, const Value& b, const Factor& beta,
                const Factor& alpha) {
  return ScaleAndAdd(x, Matmul(a, b), beta, alpha);
}

Value AddMv(const Value& x, const Value& matrix, const Value& vector, const Factor& beta,
            const Factor& alpha) {
  return ScaleAndAdd(x, Contract(matrix, {{}, {1}}, vector, {{}, {0}}), beta, alpha);
}

Value AddBmm(const Value& x, const Value& a, const Value& b, const Factor& beta,
             const Factor& alpha) {
  TPU_REQUIRE(a.rank() == 3 && b.rank() == 3);
  return Convert(ScaleAndAdd(x, Contract(a, {{}, {0, 2}}, b, {{}, {0, 1}}), beta, alpha),
                 x.dtype());
}

Value VectorDot(const Value& a, const Value& b) {
  TPU_REQUIRE(a.rank() == 1 && a.type == b.type);
  return Convert(Contract(a, {{}, {0}}, b, {{}, {0}}), a.dtype());
}

const Table kOps = {
    {"mm bmm", kNumbers, Matmul},
    {"addmm baddbmm", kNumbers, AddMatmul},
    {"addmv", kNumbers, AddMv},
    {"addbmm", kNumbers, AddBmm},
    {"dot", kNumbers, VectorDot},
    {"vdot", kNumbers, [](Value a, Value b) { return VectorDot(Conj(a), b); }},
};

}  // namespace
}  // namespace torch_tpu::lower
