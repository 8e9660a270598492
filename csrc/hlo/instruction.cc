#include "hlo/instruction.h"

#include "hlo/syntax.h"

namespace torch_tpu::hlo {
namespace {

template <typename T, typename Print>
std::string CommaSeparated(const std::vector<T>& items, const Print& print) {
  std::string text;
  for (const T& item : items) text.append(text.empty() ? "" : ", ").append(print(item));
  return text;
}

std::string Name(const Value& value) { return "%" + std::to_string(value.id); }

std::string Nested(const Region& region) {
  return "{\n  ^body(" + CommaSeparated(region.arguments, Declaration) + "):\n" +
         Listing(region, "stablehlo.return") + "  }";
}

}  // namespace

std::vector<Type> TypesOf(const Values& values) {
  std::vector<Type> types;
  types.reserve(values.size());
  for (const Value& value : values) types.push_back(value.type);
  return types;
}

std::string Declaration(const Value& value) {
  return Name(value) + ": " + syntax::TypeName(value.type);
}

std::string TypeList(const Values& values) {
  return "(" +
         CommaSeparated(values, [](const Value& value) { return syntax::TypeName(value.type); }) +
         ")";
}

std::string Listing(const Region& region, std::string_view return_op) {
  std::string text;
  for (const auto& [op, operands, results, attributes, regions] : region.instructions) {
    text.append("  ").append(CommaSeparated(results, Name)).append(" = \"").append(op);
    text.append("\"(").append(CommaSeparated(operands, Name)).append(")");
    if (!regions.empty()) text.append(" (").append(CommaSeparated(regions, Nested)).append(")");
    if (!attributes.text.empty()) text.append(" {").append(attributes.text).append("}");
    text.append(" : ").append(TypeList(operands)).append(" -> ").append(TypeList(results));
    if (!attributes.location.empty()) text.append(" ").append(attributes.location);
    text += '\n';
  }
  text.append("  \"").append(return_op).append("\"(").append(CommaSeparated(region.results, Name));
  return text + ") : " + TypeList(region.results) + " -> ()\n";
}

}  // namespace torch_tpu::hlo
