// Comparisons, predicates, logic and selection.

#include "lower/common.h"

namespace torch_tpu::lower {
namespace {

Value Where(const Value& condition, const Value& a, const Value& b) {
  DType dtype = CommonDType({a, b});
  return Select(condition, Convert(a, dtype), Convert(b, dtype));
}

Value MaskedFill(const Value& x, const Value& mask, const Value& value) {
  TPU_REQUIRE(value.rank() == 0 && (IsComplex(x) || !IsComplex(value)));
  return Select(mask, Convert(value, x.dtype(), Overflow::kRaise), x);
}

Value IsIn(const Value& elements, const Value& set, Unused /*assume_unique*/, bool invert) {
  RequireDType(elements.dtype(), kReals);
  DType dtype = CommonDType({elements, set});
  Value matches = Equal(Unsqueeze(Convert(elements, dtype), -1), Flatten(Convert(set, dtype)));
  Value found = Max(matches, {elements.rank()});
  return invert ? ~found : found;
}

Value IsInfinity(const Value& x, double infinity) {
  return IsFloat(x) ? Equal(x, infinity) : Constant(false, DType::Bool, x.shape());
}

Values Assert(const Value& condition, const std::string& message) {
  TPU_REQUIRE(condition.numel() == 1);
  CheckAll(Truth(condition), message);
  return {};
}

const Table kOps = {
    ExactPointwise("eq.Tensor eq.Scalar", kStorable, Both<Equal>),
    ExactPointwise("ne.Tensor ne.Scalar", kStorable, Both<NotEqual>),
    ExactPointwise("lt.Tensor lt.Scalar", kOrdered, [](Value a, Value b) { return a < b; }),
    ExactPointwise("le.Tensor le.Scalar", kOrdered, [](Value a, Value b) { return a <= b; }),
    ExactPointwise("gt.Tensor gt.Scalar", kOrdered, [](Value a, Value b) { return a > b; }),
    ExactPointwise("ge.Tensor ge.Scalar", kOrdered, [](Value a, Value b) { return a >= b; }),

    ExactPointwise("isnan", kStorable, IsNan),
    ExactPointwise("isinf", kAll, IsInf),
    ExactPointwise("isposinf", kOrdered, [](Value x) { return IsInfinity(x, kInfinity); }),
    ExactPointwise("isneginf", kOrdered, [](Value x) { return IsInfinity(x, -kInfinity); }),
    ExactPointwise("signbit", kOrdered, SignBit),
    {"isin.Tensor_Tensor isin.Tensor_Scalar", kReals, IsIn},
    {"isin.Scalar_Tensor", kReals, IsIn, {.has_wrong_meta = true}},

    ExactPointwise("logical_not", kAll, [](Value x) { return ~Truth(x); }),
    ExactPointwise("logical_and", kAll, [](Value a, Value b) { return Truth(a) & Truth(b); }),
    ExactPointwise("logical_or", kAll, [](Value a, Value b) { return Truth(a) | Truth(b); }),
    ExactPointwise("logical_xor", kAll, [](Value a, Value b) { return Truth(a) ^ Truth(b); }),

    {"where.self", kBools, Where, {.strides = Strides::kPointwise}},
    {"masked_fill.Scalar masked_fill.Tensor", kStorable, MaskedFill, {.writes_expanded = true}},
    ExactPointwise("heaviside", kOrdered,
                   [](Value x, Value at_zero) {
                     return Select(Equal(x, 0), at_zero, Convert(x > 0, x.dtype()));
                   }),

    {"_assert_async.msg", kAll, Assert},
    {"_assert_async", kAll, [](Value x) { return Assert(x, "expected a nonzero value"); }},
};

}  // namespace
}  // namespace torch_tpu::lower
