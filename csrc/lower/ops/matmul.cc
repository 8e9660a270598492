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

Value Int8Matmul(const Value& a, const Value& b) {
  TPU_REQUIRE(a.rank() == 2 && b.rank() == 2 && a.dtype() == DType::Char);
  return Dot(a, {{}, {1}}, b, {{}, {0}}, DType::Int, Precision::kDefault);
}

// Every float8 value is exact in bfloat16, so this multiplies in bfloat16, which needs no float8
// hardware.
Value ScaledMatmul(const Value& a, const Value& b, const Value& a_scale, const Value& b_scale,
                   const Optional& bias, Unused /*result_scale*/, std::optional<DType> dtype) {
  TPU_REQUIRE(a.rank() == 2 && b.rank() == 2 && c10::isFloat8Type(a.dtype()) &&
              c10::isFloat8Type(b.dtype()));
  TPU_REQUIRE(a_scale.numel() == 1 || a_scale.shape() == Dims({a.size(0), 1}));
  TPU_REQUIRE(b_scale.numel() == 1 || b_scale.shape() == Dims({1, b.size(1)}));
  Value product =
      Matmul(Convert(a, DType::BFloat16), Convert(b, DType::BFloat16)) * a_scale * b_scale;
  return Convert(bias ? product + Convert(*bias, DType::Float) : product,
                 dtype.value_or(a.dtype()));
}

// ScaledMatmul for torch.nn.functional.scaled_mm. The recipes are ignored, because the shapes of
// the scales imply them.
Value ScaledMatmulByRecipe(const Value& a, const Value& b, const Values& a_scales,
                           Unused /*a_recipe*/, Unused /*a_swizzle*/, const Values& b_scales,
                           Unused /*b_recipe*/, Unused /*b_swizzle*/, const Optional& bias,
                           std::optional<DType> dtype, const Dims& contracted) {
  TPU_REQUIRE(a_scales.size() == 1 && b_scales.size() == 1 && contracted.empty());
  return ScaledMatmul(a, b, a_scales[0], b_scales[0], bias, {}, dtype);
}

Value Int8WeightMatmul(const Value& x, const Value& weight, const Value& scales) {
  TPU_REQUIRE(x.rank() == 2 && weight.rank() == 2 && weight.dtype() == DType::Char);
  TPU_REQUIRE(scales.shape() == Dims{weight.size(0)});
  return Convert(Contract(x, {{}, {1}}, Convert(weight, x.dtype()), {{}, {1}}) * Widen(scales),
                 x.dtype());
}

const Table kOps = {
    {"mm bmm", kNumbers, Matmul},
    {"addmm baddbmm", kNumbers, AddMatmul},
    {"addmv", kNumbers, AddMv},
    {"addbmm", kNumbers, AddBmm},
    {"dot", kNumbers, VectorDot},
    {"vdot", kNumbers, [](Value a, Value b) { return VectorDot(Conj(a), b); }},
    {"_int_mm", kInts, Int8Matmul},
    {"_weight_int8pack_mm", kFloats, Int8WeightMatmul},
    {"_scaled_mm", kExotics, ScaledMatmul},
    {"_scaled_mm_v2", kExotics, ScaledMatmulByRecipe},
};

}  // namespace
}  // namespace torch_tpu::lower
