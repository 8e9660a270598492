#include "padding/rule.h"

#include <map>

#include "base/sharding.h"

namespace torch_tpu::padding {
namespace {

std::map<std::string_view, Rule>& AllRules() {
  static auto& rules = *new std::map<std::string_view, Rule>;
  return rules;
}

Paddeds PadElementwise(Rewriting& op) {
  AlignAll(op.operands);
  return op.Repeat(ValuesOf(op.operands), op.operands[0].layout);
}

}  // namespace

Paddeds Rewriting::Repeat(const Values& inputs, const Layout& layout) const {
  std::vector<Type> types = TypesOf(instruction.results);
  for (Type& type : types) type.shape = Bounds(layout);
  return InLayout(Repeat(inputs, types), layout);
}

Values Rewriting::Repeat(const Values& inputs, const std::vector<Type>& results) const {
  Function& function = Function::Current();
  std::vector<Region> regions;
  regions.reserve(bodies.size());
  for (size_t i = 0; i < bodies.size(); ++i) {
    regions.push_back(function.BuildRegion(TypesOf(instruction.regions[i].arguments), bodies[i]));
  }
  return function.Emit(instruction.op, inputs, results, instruction.attributes, std::move(regions));
}

Values ValuesOf(const Paddeds& values) {
  Values plain;
  for (const Padded& x : values) plain.push_back(x.value);
  return plain;
}

Paddeds InLayout(const Values& values, const Layout& layout) {
  Paddeds padded;
  for (const Value& value : values) padded.push_back({value, layout});
  return padded;
}

Layout PickAxes(const Layout& layout, const Dims& dims) {
  Layout picked;
  for (int64_t dim : dims) picked.push_back(layout[dim]);
  return picked;
}

Layout JoinAxes(Layout first, const Layout& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

Rules::Rules(std::initializer_list<std::pair<std::string_view, Rule>> rules) {
  AllRules().insert(rules.begin(), rules.end());
}

Rule FindRule(const Instruction& instruction) {
  const std::type_info& details = instruction.attributes.details.type();
  if (details == typeid(Elementwise) || details == typeid(Sharding)) return PadElementwise;
  auto found = AllRules().find(instruction.op);
  return found == AllRules().end() ? nullptr : found->second;
}

}  // namespace torch_tpu::padding
