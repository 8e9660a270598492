// A barrier on several arrays passes each of them on as it is.

#include "padding/rule.h"

namespace torch_tpu::padding {
namespace {

Paddeds PadBarrier(Rewriting& op) {
  Values inputs = ValuesOf(op.operands);
  Values results = op.Repeat(inputs, TypesOf(inputs));
  for (size_t i = 0; i < results.size(); ++i) op.operands[i].value = results[i];
  return op.operands;
}

const Rules kRules = {{"stablehlo.optimization_barrier", PadBarrier}};

}  // namespace
}  // namespace torch_tpu::padding
