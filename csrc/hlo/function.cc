#include "hlo/function.h"

#include <algorithm>
#include <ranges>
#include <utility>

#include "hlo/syntax.h"

namespace torch_tpu::hlo {
namespace {

thread_local Function* current = nullptr;

template <typename T, typename Print>
std::string Join(const std::vector<T>& items, const Print& print) {
  std::string text;
  for (const T& item : items) text.append(text.empty() ? "" : ", ").append(print(item));
  return text;
}

std::string Name(int id) { return "%" + std::to_string(id); }

std::string TypeList(const std::vector<Type>& types) {
  return "(" + Join(types, syntax::TypeName) + ")";
}

std::vector<int> Ids(const Values& values) {
  std::vector<int> ids;
  for (const Value& value : values) {
    TORCH_CHECK(value.defined(), "an operand is missing");
    ids.push_back(value.id);
  }
  return ids;
}

std::string Return(const std::string& op, const Values& results) {
  return "  \"" + op + "\"(" + Join(Ids(results), Name) + ") : " + TypeList(TypesOf(results)) +
         " -> ()\n";
}

}  // namespace

Function::Function() : enclosing_(std::exchange(current, this)) {}

Function::~Function() { current = enclosing_; }

Function& Function::Current() {
  TORCH_INTERNAL_ASSERT(current);
  return *current;
}

Value Function::NewValue(Type type) { return {.id = value_count_++, .type = std::move(type)}; }

Value Function::AddParameter(Parameter parameter) {
  Value value = NewValue(parameter.type);
  parameters_.push_back({.parameter = std::move(parameter), .id = value.id});
  return value;
}

const Parameter* Function::FindParameter(const Value& value) const {
  auto found = std::ranges::lower_bound(parameters_, value.id, {}, &Declared::id);
  return found != parameters_.end() && found->id == value.id ? &found->parameter : nullptr;
}

void Function::Alias(const Value& parameter, size_t result) {
  std::ranges::lower_bound(parameters_, parameter.id, {}, &Declared::id)->aliased_result = result;
}

Values Function::Emit(std::string_view op, const Values& operands, const std::vector<Type>& results,
                      std::string_view attributes, const std::vector<Region>& regions) {
  Values values;
  for (const Type& type : results) values.push_back(NewValue(type));
  Instruction instruction{.uses = Ids(operands), .results = Ids(values)};

  std::string& text = instruction.text;
  text.append("  ").append(Join(instruction.results, Name)).append(" = \"").append(op);
  text.append("\"(").append(Join(instruction.uses, Name)).append(")");
  if (!regions.empty()) text.append(" (").append(Join(regions, std::mem_fn(&Region::text))) += ')';
  if (!attributes.empty()) text.append(" {").append(attributes).append("}");
  text.append(" : ").append(TypeList(TypesOf(operands))).append(" -> ").append(TypeList(results));
  text += '\n';

  for (const Region& region : regions) {
    instruction.uses.insert(instruction.uses.end(), region.uses.begin(), region.uses.end());
  }
  instructions_.push_back(std::move(instruction));
  return values;
}

Region Function::BuildRegion(const std::vector<Type>& arguments, const RegionBody& body) {
  Values values;
  for (const Type& type : arguments) values.push_back(NewValue(type));
  auto declare = [](const Value& v) { return Name(v.id) + ": " + syntax::TypeName(v.type); };
  Region region{.text = "{\n  ^body(" + Join(values, declare) + "):\n"};

  size_t first = instructions_.size();
  Values results = body(values);
  region.uses = Ids(results);
  for (const Instruction& instruction : instructions_ | std::views::drop(first)) {
    region.text += instruction.text;
    region.uses.insert(region.uses.end(), instruction.uses.begin(), instruction.uses.end());
  }
  instructions_.resize(first);
  region.text += Return("stablehlo.return", results) + "  }";
  return region;
}

Function::Definition Function::Finish(const Values& results) const {
  std::vector<bool> used(value_count_);
  auto is_used = [&](int id) { return static_cast<bool>(used[id]); };
  for (int id : Ids(results)) used[id] = true;
  for (const Instruction& instruction : std::views::reverse(instructions_)) {
    if (std::ranges::none_of(instruction.results, is_used)) continue;
    for (int id : instruction.uses) used[id] = true;
  }

  Definition definition;
  std::string& text = definition.text;
  text = "(";
  for (const auto& [parameter, id, aliased_result] : parameters_) {
    if (!used[id] && parameter.name.empty()) continue;
    if (!definition.parameters.empty()) text += ", ";
    text += Name(id) + ": " + syntax::TypeName(parameter.type);
    if (aliased_result) {
      text += " {tf.aliasing_output = " + std::to_string(*aliased_result) + " : i32}";
    }
    if (!parameter.name.empty()) text += " {torch.name = " + syntax::String(parameter.name) + "}";
    definition.parameters.push_back(parameter);
  }
  text += ") -> " + TypeList(TypesOf(results)) + " {\n";
  for (const Instruction& instruction : instructions_) {
    if (std::ranges::any_of(instruction.results, is_used)) text += instruction.text;
  }
  text += Return("func.return", results) + "}\n";
  return definition;
}

Value Emit(std::string_view op, const Values& operands, const Type& result,
           std::string_view attributes, const std::vector<Region>& regions) {
  return Function::Current().Emit(op, operands, {result}, attributes, regions)[0];
}

std::vector<Type> TypesOf(const Values& values) {
  std::vector<Type> types;
  types.reserve(values.size());
  for (const Value& value : values) types.push_back(value.type);
  return types;
}

}  // namespace torch_tpu::hlo
