#include "hlo/compile_cost.h"

#include <set>

namespace torch_tpu::hlo {
namespace {

bool JoinsAnotherLoop(const Instruction& instruction) {
  static const std::set<std::string_view> views = {
      "stablehlo.broadcast_in_dim", "stablehlo.constant",
      "stablehlo.dynamic_slice",    "stablehlo.iota",
      "stablehlo.reshape",          "stablehlo.slice",
      "stablehlo.transpose"};
  return instruction.attributes.details.type() == typeid(Elementwise) ||
         views.contains(instruction.op);
}

}  // namespace

int CompileCost(const Region& function) {
  constexpr int kCostOfALoop = 16;
  constexpr int kInstructionsPerOp = 8;
  int light = 0;
  int cost = 1;
  for (const Instruction& instruction : function.instructions) {
    if (JoinsAnotherLoop(instruction)) {
      ++light;
    } else {
      cost += kCostOfALoop;
    }
  }
  return cost + light / kInstructionsPerOp;
}

}  // namespace torch_tpu::hlo
