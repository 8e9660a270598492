#include "hlo/compile_cost.h"

#include <algorithm>
#include <set>

namespace torch_tpu::hlo {

int CompileCost(const Instruction& instruction) {
  constexpr int kCostOfALoop = 16;
  static const std::set<std::string_view> free_ops = {"stablehlo.broadcast_in_dim",
                                                      "stablehlo.constant",
                                                      "stablehlo.convert",
                                                      "stablehlo.dynamic_slice",
                                                      "stablehlo.iota",
                                                      "stablehlo.reshape",
                                                      "stablehlo.slice",
                                                      "stablehlo.transpose"};
  if (free_ops.contains(instruction.op)) return 0;
  return instruction.attributes.details.type() == typeid(Elementwise) ? 1 : kCostOfALoop;
}

int CompileCost(const Region& function) {
  int cost = 0;
  for (const Instruction& instruction : function.instructions) cost += CompileCost(instruction);
  return std::max(cost, 1);
}

}  // namespace torch_tpu::hlo
