// Casts to and from the float8 dtypes that match PyTorch's CPU, where XLA's own casts differ.
#pragma once

#include "hlo/instruction.h"

namespace torch_tpu::hlo {

// Converts `x`, which must be float32, to a float8 dtype.
Value ToFloat8(const Value& x, DType dtype);

// Converts float8_e8m0fnu, which is a bare exponent, to float32. Programs hold that dtype as uint8,
// so no plugin has to support it.
Value ExponentToFloat(const Value& x);

}  // namespace torch_tpu::hlo
