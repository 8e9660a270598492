#include "hlo/copier.h"

namespace torch_tpu::hlo {

void Copier::Define(const Values& originals, const Values& copies) {
  for (size_t i = 0; i < originals.size(); ++i) copies_[originals[i].id] = copies[i];
}

Values Copier::Find(const Values& originals) const {
  Values copies;
  copies.reserve(originals.size());
  for (const Value& original : originals) copies.push_back(Find(original));
  return copies;
}

void Copier::Copy(const Instruction& instruction, const Values& operands) {
  Function& function = Function::Current();
  std::vector<Region> regions;
  regions.reserve(instruction.regions.size());
  for (const Region& region : instruction.regions) {
    regions.push_back(function.BuildRegion(TypesOf(region.arguments), [&](const Values& inputs) {
      Define(region.arguments, inputs);
      for (const Instruction& inner : region.instructions) Copy(inner);
      return Find(region.results);
    }));
  }
  Define(instruction.results, function.Emit(instruction.op, operands, TypesOf(instruction.results),
                                            instruction.attributes, std::move(regions)));
}

Values Inline(const Region& function, const Values& arguments) {
  Copier copier;
  copier.Define(function.arguments, arguments);
  for (const Instruction& instruction : function.instructions) copier.Copy(instruction);
  return copier.Find(function.results);
}

void ForEachUse(const Instruction& instruction, c10::function_ref<void(const Value&)> visit) {
  for (const Value& operand : instruction.operands) visit(operand);
  for (const Region& region : instruction.regions) {
    for (const Instruction& inner : region.instructions) ForEachUse(inner, visit);
    for (const Value& result : region.results) visit(result);
  }
}

}  // namespace torch_tpu::hlo
