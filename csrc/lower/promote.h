#pragma once

#include "lower/op.h"

// PyTorch's type promotion, and the table rows for pointwise ops, which are built on it.
namespace torch_tpu::lower {

DType DefaultDType();
// Returns the dtype that the operands promote to, as torch.result_type does.
DType CommonDType(const Values& operands);
// The dtype that PyTorch computes in: float32 for the 16-bit floats.
DType WideDType(DType dtype);
Value Widen(const Value& x);
// Converts each defined value to `dtype`.
Values Narrowed(Values values, DType dtype);

enum class Promotion : uint8_t {
  kWide,     // To the common dtype, computing 16-bit floats in float32.
  kToFloat,  // Like kWide, but integers and bools become the default dtype.
  kExact,    // To the common dtype, with no widening.
};

// Returns the row for an op whose operands are promoted before its lowering gets them. `dtypes`
// constrains the promoted dtype.
Op Pointwise(std::string names, int dtypes, Lowering lowering,
             Promotion promotion = Promotion::kWide);
Op FloatPointwise(std::string names, int dtypes, Lowering lowering);
Op ExactPointwise(std::string names, int dtypes, Lowering lowering);

}  // namespace torch_tpu::lower
