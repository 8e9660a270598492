#include "execute/gates.h"

#include "hlo/gate.h"
#include "padding/dynamism.h"

namespace torch_tpu::execute {
namespace {

// The new kernel takes the old one's operands, then the previous value of each of `results` that
// is not among those, and last whether the earlier checks have passed.
KernelRef Gated(const Kernel& plain, const Dims& results) {
  Kernel kernel{.results = plain.results,
                .checks = plain.checks,
                .libraries = plain.libraries,
                .id = Hash(plain.id).Add(results),
                .op = plain.op,
                .origin = plain.origin};
  hlo::Function function;
  hlo::Values arguments;
  auto add_parameter = [&](const Type& type) {
    // A named parameter stays even if it is unused, so the operands keep their positions.
    arguments.push_back(function.AddParameter({.type = type, .name = "operand"}));
    return static_cast<int>(arguments.size()) - 1;
  };
  for (const hlo::Value& argument : plain.body.arguments) add_parameter(argument.type);
  std::map<size_t, hlo::Value> previous;
  for (int64_t index : results) {
    Kernel::Result& result = kernel.results[index];
    if (result.reuses < 0) result.reuses = add_parameter(*result.type);
    previous[index] = arguments[result.reuses];
  }
  kernel.gate = add_parameter({{}, DType::Bool});

  hlo::Function::Definition definition = function.Finish(
      hlo::EmitGated(plain.body, arguments, previous, plain.checks.size(), arguments.back()));
  kernel.definition = std::move(definition.text);
  kernel.exposure = hlo::ExposureOf(definition.body);
  kernel.body = std::move(definition.body);
  kernel.structure = padding::StructureOf(kernel.body);
  return std::make_shared<Kernel>(std::move(kernel));
}

}  // namespace

std::vector<bool> Gates::Add(Recording& recording, const Liveness& liveness) {
  // By slot: whether the slot follows from a check.
  std::vector<bool> is_suspect(recording.slots.size());
  std::vector<bool> is_gated(recording.slots.size());
  for (int i = 0; Node& node : recording.nodes) {
    // A piece with checks ends before the next one starts, so the host stops the later updates.
    if (std::ranges::binary_search(recording.ends, i++))
      is_suspect.assign(is_suspect.size(), false);
    bool follows_check =
        std::ranges::any_of(recording.OperandsOf(node), [&](int slot) { return is_suspect[slot]; });
    if (!node.checks_on_device && !follows_check) continue;
    Dims results;
    for (int slot : node.results()) {
      is_suspect[slot] = true;
      is_gated[slot] = recording.previous[slot] >= 0 && liveness.IsWanted(slot);
      if (is_gated[slot]) results.push_back(slot - node.first_result);
    }
    if (!results.empty()) GateNode(recording, node, results);
  }
  return is_gated;
}

void Gates::GateNode(Recording& recording, Node& node, const Dims& results) {
  Hash key = Hash(node.kernel->id).Add(node.kernel->op).Add(results);
  const KernelRef* gated = kernels_.Find(key);
  if (!gated) {
    gated = &kernels_.Add(key, Gated(*node.kernel, results), node.kernel->definition.size());
  }
  std::span<const int> plain = recording.OperandsOf(node);
  std::vector<int> operands(plain.begin(), plain.end());
  for (int64_t index : results) {
    if (node.kernel->results[index].reuses < 0) {
      operands.push_back(recording.previous[node.first_result + index]);
    }
  }
  // This `true` is a placeholder. The assembler passes the outcome of the earlier checks instead.
  operands.push_back(recording.AddSlot(scalars_.Get(Encode(true, DType::Bool), DType::Bool)));
  recording.Replace(node, *gated, operands);
}

}  // namespace torch_tpu::execute
