#pragma once

#include "hlo/function.h"

namespace torch_tpu::hlo {

// Returns uniform bits from a Philox stream, as uint32 or uint64. `seed` and `counter` are uint64
// scalars.
Value RandomBits(const Value& seed, const Value& counter, const Type& type);

}  // namespace torch_tpu::hlo
