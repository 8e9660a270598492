// Casts to and from the float8 dtypes, where XLA's own are not the CPU's.
#pragma once

#include "hlo/instruction.h"

namespace torch_tpu::hlo {

// `x` must be float32.
Value ToFloat8(const Value& x, DType dtype);

// float8_e8m0fnu is a bare exponent. Programs hold it as uint8, so no plugin has to know it.
Value ExponentToFloat(const Value& x);

}  // namespace torch_tpu::hlo
