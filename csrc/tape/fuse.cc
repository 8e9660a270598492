#include "tape/fuse.h"

#include "hlo/copier.h"

namespace torch_tpu::tape {

Fused Fuse(const Recording& recording, const std::vector<int>& results,
           const std::vector<int>& replaced) {
  constexpr const char* kName = "replayed graph";
  Kernel kernel;
  hlo::Function function;
  hlo::Values values(recording.slots.size());
  hlo::Values verdicts;
  for (const Node& node : recording.nodes) {
    hlo::Values operands;
    for (int slot : recording.OperandsOf(node)) {
      if (!values[slot].defined()) {
        values[slot] = function.AddParameter({recording.slots[slot]->type(), slot});
      }
      operands.push_back(values[slot]);
    }
    hlo::Values returned = hlo::Inline(node.kernel->body, operands);
    std::copy_n(returned.begin(), node.result_count(), values.begin() + node.first_result);
    verdicts.insert(verdicts.end(), returned.begin() + node.result_count(), returned.end());
    std::ranges::copy(node.kernel->checks, std::back_inserter(kernel.checks));
    kernel.libraries.insert(node.kernel->libraries.begin(), node.kernel->libraries.end());
  }
  if (results.empty() && verdicts.empty()) return {};

  hlo::Values returned;
  for (int slot : results) returned.push_back(values[slot]);
  returned.insert(returned.end(), verdicts.begin(), verdicts.end());
  auto [text, parameters, body] = function.Finish(returned);
  Fused fused;
  std::vector<int> operand_of_slot(recording.slots.size(), -1);
  for (const hlo::Parameter& parameter : parameters) {
    operand_of_slot[parameter.source] = static_cast<int>(fused.operands.size());
    fused.operands.push_back(parameter.source);
  }
  for (size_t i = 0; i < results.size(); ++i) {
    int reuses = replaced[i] < 0 ? -1 : operand_of_slot[replaced[i]];
    kernel.results.push_back({std::make_shared<Type>(returned[i].type), reuses});
  }
  // A graph's shapes are fixed. As an op of its own, it is never taken for another graph's ops with
  // dynamic dimensions.
  kernel.op = Hash().Add(kName).Add(text);
  kernel.definition = std::move(text);
  kernel.origin = std::make_shared<Origin>(Origin{kName});
  kernel.body = std::move(body);
  fused.kernel = Complete(std::move(kernel), BlockSize::kFewLaunches);
  return fused;
}

}  // namespace torch_tpu::tape
