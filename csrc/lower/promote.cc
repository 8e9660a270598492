#include "lower/promote.h"

#include <c10/core/DefaultDtype.h>

namespace torch_tpu::lower {
namespace {

DType Promote(DType a, DType b) {
  if (a == DType::Undefined) return b;
  return b == DType::Undefined ? a : c10::promoteTypes(a, b);
}

// Combines the dtypes of two priority classes. Tensors outrank 0-dim tensors, which outrank Python
// scalars. The lower class matters only if its kind is higher (bool < integer < float < complex).
DType Outrank(DType higher, DType lower) {
  if (c10::isComplexType(higher)) return higher;
  if (c10::isComplexType(lower)) {
    return c10::isFloatingType(higher) ? c10::toComplexType(higher) : lower;
  }
  if (c10::isFloatingType(higher)) return higher;
  if (higher == DType::Bool || c10::isFloatingType(lower)) return Promote(higher, lower);
  return higher == DType::Undefined ? lower : higher;
}

DType NumberDType(const Value& number) {
  if (IsComplex(number)) return c10::toComplexType(DefaultDType());
  return IsFloat(number) ? DefaultDType() : number.dtype();
}

Values CallPromoted(const Lowering& lowering, Arguments arguments, int dtypes,
                    Promotion promotion) {
  arguments.resize(lowering.bindings.size());
  Values operands;
  for (size_t i = 0; i < arguments.size(); ++i) {
    const Value* value = std::get_if<Value>(&arguments[i]);
    if (value && lowering.bindings[i] == Binding::kOperand) operands.push_back(*value);
  }
  DType common = CommonDType(operands);
  if (promotion == Promotion::kToFloat && c10::isIntegralType(common, /*includeBool=*/true)) {
    common = DefaultDType();
  }
  RequireDType(common, dtypes);

  DType compute = promotion == Promotion::kExact ? common : WideDType(common);
  for (Argument& argument : arguments) {
    if (Value* value = std::get_if<Value>(&argument)) {
      // A scalar goes straight to the compute dtype, without being rounded to the common dtype
      // first.
      *value = Convert(value->rank() == 0 ? *value : Convert(*value, common), compute);
    }
  }
  Values results = lowering.call(arguments);
  for (Value& result : results) {
    if (result.dtype() == compute) result = Convert(result, common);
  }
  return results;
}

}  // namespace

DType DefaultDType() { return c10::get_default_dtype_as_scalartype(); }

DType CommonDType(const Values& operands) {
  DType tensors = DType::Undefined;
  DType zero_dims = DType::Undefined;
  DType numbers = DType::Undefined;
  for (const Value& operand : operands) {
    if (operand.weak) {
      numbers = Promote(numbers, NumberDType(operand));
    } else if (operand.rank() == 0) {
      zero_dims = Promote(zero_dims, operand.dtype());
    } else {
      tensors = Promote(tensors, operand.dtype());
    }
  }
  return Outrank(tensors, Outrank(zero_dims, numbers));
}

DType WideDType(DType dtype) { return c10::isReducedFloatingType(dtype) ? DType::Float : dtype; }

Value Widen(const Value& x) { return Convert(x, WideDType(x.dtype())); }

Values Narrowed(Values values, DType dtype) {
  for (Value& value : values) {
    if (value.defined()) value = Convert(value, dtype);
  }
  return values;
}

Op Pointwise(std::string names, int dtypes, Lowering lowering, Promotion promotion) {
  Lowering promoted = lowering;
  promoted.call = [inner = std::move(lowering), dtypes, promotion](const Arguments& arguments) {
    return CallPromoted(inner, arguments, dtypes, promotion);
  };
  return {std::move(names), kStorable, std::move(promoted), {.strides = Strides::kPointwise}};
}

Op FloatPointwise(std::string names, int dtypes, Lowering lowering) {
  return Pointwise(std::move(names), dtypes, std::move(lowering), Promotion::kToFloat);
}

Op ExactPointwise(std::string names, int dtypes, Lowering lowering) {
  return Pointwise(std::move(names), dtypes, std::move(lowering), Promotion::kExact);
}

}  // namespace torch_tpu::lower
