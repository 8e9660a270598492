// Matrix products.

#include "lower/common.h"

namespace torch_tpu::lower {
namespace {

// beta * x + alpha * product. A beta of zero ignores x, even where that is NaN.
Value Accumulate(const Value& x, const Value& product, const Factor& beta, const Factor& alpha) {
  TPU_REQUIRE(WideDType(x.dtype()) == product.dtype());
  Value scaled = beta.Times(Widen(x));
  if (beta.defined()) scaled = Select(Equal(Convert(beta, product.dtype()), 0), 0, scaled);
  return alpha.Times(product) + BroadcastTo(scaled, product.shape());
}

Value AddMatmul(const Value& x, const Value& a, const Value& b, const Factor& beta,
                const Factor& alpha) {
  return Accumulate(x, Matmul(a, b), beta, alpha);
}

Value AddMv(const Value& x, const Value& matrix, const Value& vector, const Factor& beta,
            const Factor& alpha) {
  return Accumulate(x, Contract(matrix, {{}, {1}}, vector, {{}, {0}}), beta, alpha);
}

Value AddBmm(const Value& x, const Value& a, const Value& b, const Factor& beta,
             const Factor& alpha) {
  TPU_REQUIRE(a.rank() == 3 && b.rank() == 3);
  return Convert(Accumulate(x, Contract(a, {{}, {0, 2}}, b, {{}, {0, 1}}), beta, alpha), x.dtype());
}

Value VectorDot(const Value& a, const Value& b) {
  TPU_REQUIRE(a.rank() == 1 && a.type == b.type);
  return Convert(Contract(a, {{}, {0}}, b, {{}, {0}}), a.dtype());
}

Value Int8Matmul(const Value& a, const Value& b) {
  TPU_REQUIRE(a.rank() == 2 && b.rank() == 2 && a.dtype() == DType::Char);
  return Dot(a, {{}, {1}}, b, {{}, {0}}, DType::Int, Precision::kDefault);
}

const Table kOps = {
    {"mm bmm", kNumbers, Matmul},
    {"addmm baddbmm", kNumbers, AddMatmul},
    {"addmv", kNumbers, AddMv},
    {"addbmm", kNumbers, AddBmm},
    {"dot", kNumbers, VectorDot},
    {"vdot", kNumbers, [](Value a, Value b) { return VectorDot(Conj(a), b); }},
    {"_int_mm", kInts, Int8Matmul},
};

}  // namespace
}  // namespace torch_tpu::lower
