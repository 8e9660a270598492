#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "base/type.h"

// How types, literals and attributes are spelled: the part of StableHLO text that may change.
namespace torch_tpu::hlo::syntax {

bool IsSupported(DType dtype);
void RequireValid(const Type& type);
std::string TypeName(const Type& type);

// `bytes` hold every element in row-major order, or one element for all.
std::string Literal(const Type& type, std::string_view bytes);

std::string Integer(int64_t number);
std::string Boolean(bool value);
std::string String(std::string_view text);
std::string Location(std::string_view op, std::string_view file, int line);
// "[1, 2]", as inside the attributes that StableHLO defines itself.
std::string List(const Dims& numbers);
std::string Array(const Dims& numbers);
std::string Padding(const Dims& low, const Dims& high);
std::string Enum(std::string_view kind, std::string_view member);

// "a = 1, b = 2".
std::string Fields(const std::vector<std::pair<std::string_view, std::string>>& fields);

}  // namespace torch_tpu::hlo::syntax
