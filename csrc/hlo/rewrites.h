// The pairs of ops that XLA merges in a way that changes the result. For example:
//
//   a * b + c        becomes one fused multiply-add, which does not round the product
//   a / b / c        becomes a / (b * c)
//   log(exp(a))      becomes a
//   a * float(mask)  becomes select(mask, a, 0), which drops a NaN
//   (a + 1) + 1e-8   becomes a + (1 + 1e-8)
//   abs(a) >= 0      becomes true, even for NaN
//   a / 3            becomes a * (1 / 3)
#pragma once

#include "hlo/instruction.h"

namespace torch_tpu::hlo {

// The kinds of expression that XLA's rewrites match. `Patterns` is a bitmask of them.
enum Pattern : uint16_t {
  kProduct = 1 << 0,
  kProductWithConstant = 1 << 1,
  kSumWithConstant = 1 << 2,
  kQuotient = 1 << 3,
  kExponential = 1 << 4,
  kPower = 1 << 5,
  kRoot = 1 << 6,
  kConvertedMask = 1 << 7,
  kMagnitude = 1 << 8,
  kConstant = 1 << 9,
  kAnyComputed = kConstant - 1,
};
using Patterns = int;

// How one operand of an instruction takes part in a rewrite.
struct Use {
  // The patterns that XLA would merge into the instruction, if this operand had one of them.
  Patterns merges = 0;
  // True if XLA may remove the instruction, as it does a reshape or an addition of zero. The users
  // of the result then see this operand directly.
  bool shows_through = false;
};

// PatternsOf describes the instruction's result, and UseOf one of its operands. `has_constant` says
// whether any operand is known at compile time.
Patterns PatternsOf(const Instruction& instruction, bool has_constant);
Use UseOf(const Instruction& instruction, size_t operand, bool has_constant);

// Whether the instruction only selects or rearranges elements.
bool OnlyMoves(const Instruction& instruction);

}  // namespace torch_tpu::hlo
