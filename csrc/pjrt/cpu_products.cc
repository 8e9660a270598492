#include "pjrt/cpu_products.h"

#include <c10/util/StringUtil.h>

#include <array>

namespace torch_tpu::pjrt {
namespace {

constexpr size_t kNowhere = std::string_view::npos;

// TakeName and TakeType return the first value name or tensor type in `text`, and advance `text`
// past it.
std::string_view TakeName(std::string_view& text) {
  text.remove_prefix(std::min(text.find('%'), text.size()));
  std::string_view name = text.substr(0, text.find_first_of(",) "));
  text.remove_prefix(name.size());
  return name;
}

std::string_view TakeType(std::string_view& text) {
  text.remove_prefix(std::min(text.find("tensor<"), text.size()));
  std::string_view type = text.substr(0, text.find('>') + 1);
  text.remove_prefix(type.size());
  return type;
}

// Returns the element type with the closing bracket, such as "f32>" for "tensor<2x3xf32>".
std::string_view ElementOf(std::string_view type) {
  return type.substr(type.find_last_of("x<") + 1);
}

bool IsNarrower(std::string_view operand, std::string_view result) {
  if (result == "f32>") return operand == "bf16>";
  return result == "i32>" && (operand == "i8>" || operand == "ui8>");
}

// Widens the operands of the one matrix product on `line`, which is in MLIR's generic syntax or in
// StableHLO's own. `converted` counts the conversions so far, to give each a unique name.
std::string Widened(std::string_view line, int& converted) {
  size_t op = line.find("stablehlo.dot");
  size_t signature = line.find(" : (", op);
  if (signature == kNowhere) return std::string(line);
  std::string_view rest = line.substr(op, signature - op);
  std::array names = {TakeName(rest), TakeName(rest)};
  rest = line.substr(signature);
  std::array types = {TakeType(rest), TakeType(rest)};
  std::string_view wide = ElementOf(TakeType(rest));
  if (!IsNarrower(ElementOf(types[0]), wide) || !IsNarrower(ElementOf(types[1]), wide)) {
    return std::string(line);
  }

  std::string conversions;
  std::string product(line);
  auto replace = [&](std::string_view part, const std::string& replacement) {
    product.replace(part.data() - line.data(), part.size(), replacement);
  };
  std::array<std::string, 2> wide_names, wide_types;
  for (size_t i = 0; i < 2; ++i) {
    wide_names[i] = c10::str("%widened_operand_", converted++);
    wide_types[i] = c10::str(types[i].substr(0, types[i].rfind(ElementOf(types[i]))), wide);
    conversions += c10::str(wide_names[i], " = \"stablehlo.convert\"(", names[i], ") : (", types[i],
                            ") -> ", wide_types[i], " ");
  }
  // Replacing from the end keeps the earlier positions valid.
  replace(types[1], wide_types[1]);
  replace(types[0], wide_types[0]);
  replace(names[1], wide_names[1]);
  replace(names[0], wide_names[0]);
  return conversions + product;
}

// Whether the line defines a value as a matrix product.
bool IsProduct(std::string_view line) {
  size_t equals = line.find(" = ");
  if (equals == kNowhere || line[line.find_first_not_of(" \t")] != '%') return false;
  std::string_view op = line.substr(equals + 3);
  return op.starts_with("stablehlo.dot") || op.starts_with("\"stablehlo.dot");
}

}  // namespace

std::string WithWideProducts(std::string_view stablehlo) {
  std::string text;
  int converted = 0;
  while (!stablehlo.empty()) {
    size_t newline = stablehlo.find('\n');
    std::string_view line = stablehlo.substr(0, newline == kNowhere ? kNowhere : newline + 1);
    stablehlo.remove_prefix(line.size());
    if (IsProduct(line)) {
      text += Widened(line, converted);
    } else {
      text += line;
    }
  }
  return text;
}

}  // namespace torch_tpu::pjrt
