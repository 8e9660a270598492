#pragma once

#include "lower/op.h"

// PyTorch's type promotion, and the rows of pointwise ops, which are built on it.
namespace torch_tpu::lower {

DType DefaultDType();
// As torch.result_type.
DType CommonDType(const Values& operands);
// The dtype that PyTorch computes in: float32 for the 16-bit floats.
DType WideDType(DType dtype);
Value Widen(const Value& x);
// Converts those that are defined.
Values Narrowed(Values values, DType dtype);

enum class Promotion : uint8_t {
  kWide,     // To the common dtype, computing 16-bit floats in float32.
  kToFloat,  // The same, but integers become the default dtype.
  kExact,    // To the common dtype and no further.
};

// An op whose lowering gets its operands promoted. `dtypes` constrains the promoted dtype.
Op Pointwise(std::string names, int dtypes, Lowering lowering,
             Promotion promotion = Promotion::kWide);
Op FloatPointwise(std::string names, int dtypes, Lowering lowering);
Op ExactPointwise(std::string names, int dtypes, Lowering lowering);

}  // namespace torch_tpu::lower
