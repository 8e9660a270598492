#include "hlo/function.h"

#include <c10/util/StringUtil.h>

#include <algorithm>
#include <ranges>
#include <utility>

#include "hlo/copier.h"
#include "hlo/guard.h"
#include "hlo/syntax.h"

namespace torch_tpu::hlo {
namespace {

thread_local Function* current = nullptr;

void RequireDefined(const Values& values) {
  TORCH_CHECK(std::ranges::all_of(values, &Value::defined), "an operand is missing");
}

std::string ResultList(const Values& results, const std::vector<std::string>& attributes) {
  if (attributes.empty()) return TypeList(results);
  std::vector<std::string> declarations;
  declarations.reserve(results.size());
  for (size_t i = 0; i < results.size(); ++i) {
    declarations.push_back(syntax::TypeName(results[i].type) + " {" + attributes[i] + "}");
  }
  return "(" + c10::Join(", ", declarations) + ")";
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

const Instruction* Function::FindInstruction(const Value& value) const {
  for (const Instruction& instruction : std::views::reverse(instructions_)) {
    if (std::ranges::count(instruction.results, value.id, &Value::id) > 0) return &instruction;
  }
  return nullptr;
}

void Function::Alias(const Value& parameter, size_t result) {
  std::ranges::lower_bound(parameters_, parameter.id, {}, &Declared::id)->aliased_result = result;
}

Values Function::Emit(std::string_view op, const Values& operands, const std::vector<Type>& results,
                      Attributes attributes, std::vector<Region> regions) {
  RequireDefined(operands);
  Values values;
  for (const Type& type : results) {
    syntax::RequireValid(type);
    values.push_back(NewValue(type));
  }
  instructions_.push_back(
      {std::string(op), operands, values, std::move(attributes), std::move(regions)});
  return values;
}

Region Function::BuildRegion(const std::vector<Type>& arguments, const RegionBody& body) {
  Region region;
  for (const Type& type : arguments) region.arguments.push_back(NewValue(type));
  size_t first = instructions_.size();
  region.results = body(region.arguments);
  RequireDefined(region.results);
  std::ranges::move(instructions_ | std::views::drop(first),
                    std::back_inserter(region.instructions));
  instructions_.resize(first);
  return region;
}

Function::Definition Function::Finish(const Values& results,
                                      const std::vector<std::string>& attributes) {
  RequireDefined(results);
  std::vector<bool> used(value_count_);
  auto is_needed = [&](const Instruction& instruction) {
    return std::ranges::any_of(instruction.results,
                               [&](const Value& result) -> bool { return used[result.id]; });
  };
  for (const Value& result : results) used[result.id] = true;
  for (const Instruction& instruction : std::views::reverse(instructions_)) {
    if (!is_needed(instruction)) continue;
    ForEachUse(instruction, [&](const Value& value) { used[value.id] = true; });
  }
  std::erase_if(instructions_, std::not_fn(is_needed));
  instructions_.shrink_to_fit();

  Definition definition{.text = "(", .body = {{}, std::move(instructions_), results}};
  auto& [text, parameters, body] = definition;
  for (const auto& [parameter, id, aliased_result] : parameters_) {
    if (!used[id] && parameter.name.empty()) continue;
    if (!parameters.empty()) text += ", ";
    parameters.push_back(parameter);
    body.arguments.push_back({id, parameter.type});
    text += Declaration(body.arguments.back());
    std::vector<std::string> fields;
    if (aliased_result)
      fields.push_back(c10::str("tf.aliasing_output = ", *aliased_result, " : i32"));
    if (!parameter.name.empty()) fields.push_back("torch.name = " + syntax::String(parameter.name));
    if (!parameter.attribute.empty()) fields.push_back(parameter.attribute);
    if (!fields.empty()) text += " {" + c10::Join(", ", fields) + "}";
  }
  text += ") -> " + ResultList(results, attributes) + " {\n";
  text += Listing(Guarded(body), "func.return") + "}\n";
  return definition;
}

Value Emit(std::string_view op, const Values& operands, const Type& result, Attributes attributes,
           std::vector<Region> regions) {
  return Function::Current().Emit(op, operands, {result}, std::move(attributes),
                                  std::move(regions))[0];
}

}  // namespace torch_tpu::hlo
