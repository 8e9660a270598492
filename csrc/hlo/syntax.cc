#include "hlo/syntax.h"

#include <c10/util/StringUtil.h>

namespace torch_tpu::hlo::syntax {
namespace {

constexpr std::string_view kHexDigits = "0123456789ABCDEF";

const char* ElementName(DType dtype) {
  switch (dtype) {
      // clang-format off
    case DType::Bool:            return "i1";
    case DType::Char:            return "i8";
    case DType::Short:           return "i16";
    case DType::Int:             return "i32";
    case DType::Long:            return "i64";
    case DType::Byte:            return "ui8";
    case DType::UInt16:          return "ui16";
    case DType::UInt32:          return "ui32";
    case DType::UInt64:          return "ui64";
    case DType::Half:            return "f16";
    case DType::BFloat16:        return "bf16";
    case DType::Float:           return "f32";
    case DType::Double:          return "f64";
    case DType::ComplexFloat:    return "complex<f32>";
    case DType::ComplexDouble:   return "complex<f64>";
    case DType::Float8_e5m2:     return "f8E5M2";
    case DType::Float8_e4m3fn:   return "f8E4M3FN";
    case DType::Float8_e5m2fnuz: return "f8E5M2FNUZ";
    case DType::Float8_e4m3fnuz: return "f8E4M3FNUZ";
    case DType::Float8_e8m0fnu:  return "ui8";  // See float8.h.
    default:                     return nullptr;
      // clang-format on
  }
}

std::string CommaSeparated(const Dims& numbers) {
  std::string text;
  for (int64_t number : numbers) text += (text.empty() ? "" : ", ") + std::to_string(number);
  return text;
}

std::string Hex(std::string_view bytes) {
  std::string text = "\"0x";
  for (unsigned char byte : bytes) text += {kHexDigits[byte >> 4], kHexDigits[byte & 15]};
  return text + '"';
}

// Booleans are spelled out, because MLIR's versions disagree on how they are packed.
std::string Booleans(const Dims& shape, std::string_view bytes) {
  if (shape.empty()) return Boolean(bytes[0] != 0);
  Dims inner(shape.begin() + 1, shape.end());
  std::string text;
  for (int64_t row = 0; row < shape[0]; ++row) {
    text += (row == 0 ? "" : ", ") + Booleans(inner, bytes.substr(row * Product(inner)));
  }
  return "[" + text + "]";
}

}  // namespace

bool IsSupported(DType dtype) { return ElementName(dtype) != nullptr; }

void RequireValid(const Type& type) {
  TORCH_CHECK_TYPE(IsSupported(type.dtype), "the tpu device does not support the dtype ",
                   type.dtype);
  for (int64_t extent : type.shape)
    TORCH_CHECK(extent >= 0, "negative dimension in ", List(type.shape));
}

std::string TypeName(const Type& type) {
  RequireValid(type);
  std::string text = "tensor<";
  for (int64_t extent : type.shape) text += std::to_string(extent) + 'x';
  return text + ElementName(type.dtype) + '>';
}

std::string Literal(const Type& type, std::string_view bytes) {
  std::string elements = type.dtype != DType::Bool
                             ? Hex(bytes)
                             : Booleans(bytes.size() == 1 ? Dims{} : type.shape, bytes);
  return "dense<" + elements + "> : " + TypeName(type);
}

std::string Integer(int64_t number) { return std::to_string(number) + " : i64"; }

std::string Boolean(bool value) { return value ? "true" : "false"; }

std::string String(std::string_view text) {
  std::string quoted = "\"";
  for (char c : text) {
    if (static_cast<unsigned char>(c) < ' ') {
      quoted += {'\\', kHexDigits[c >> 4], kHexDigits[c & 15]};
      continue;
    }
    if (c == '"' || c == '\\') quoted += '\\';
    quoted += c;
  }
  return quoted + '"';
}

std::string Location(std::string_view op, std::string_view file, int line) {
  return c10::str("loc(", String(op), "(", String(file), ":", line, ":0))");
}

std::string List(const Dims& numbers) { return "[" + CommaSeparated(numbers) + "]"; }

std::string Array(const Dims& numbers) {
  return numbers.empty() ? "array<i64>" : "array<i64: " + CommaSeparated(numbers) + ">";
}

std::string Padding(const Dims& low, const Dims& high) {
  std::string rows;
  for (size_t i = 0; i < low.size(); ++i) rows += (i == 0 ? "" : ", ") + List({low[i], high.at(i)});
  return c10::str("dense<", low.empty() ? "" : "[" + rows + "]", "> : tensor<", low.size(),
                  "x2xi64>");
}

std::string Enum(std::string_view kind, std::string_view member) {
  return c10::str("#stablehlo<", kind, " ", member, ">");
}

std::string Fields(const std::vector<std::pair<std::string_view, std::string>>& fields) {
  std::string text;
  for (const auto& [name, value] : fields) {
    text.append(text.empty() ? "" : ", ").append(name).append(" = ").append(value);
  }
  return text;
}

}  // namespace torch_tpu::hlo::syntax
