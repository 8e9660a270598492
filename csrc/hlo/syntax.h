#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "base/type.h"

// The textual syntax of StableHLO's types, literals and attributes. It is kept in one place because
// it may change between versions.
namespace torch_tpu::hlo::syntax {

bool IsSupported(DType dtype);
void RequireValid(const Type& type);
std::string TypeName(const Type& type);

// Spells a constant. `bytes` holds every element in row-major order, or one element that fills the
// array.
std::string Literal(const Type& type, std::string_view bytes);

std::string Integer(int64_t number);
std::string Boolean(bool value);
std::string String(std::string_view text);
std::string Location(std::string_view op, std::string_view file, int line);
// Returns "[1, 2]", the form of a list inside StableHLO's own attributes.
std::string List(const Dims& numbers);
std::string Array(const Dims& numbers);
std::string Padding(const Dims& low, const Dims& high);
std::string Enum(std::string_view kind, std::string_view member);

// Returns "a = 1, b = 2".
std::string Fields(const std::vector<std::pair<std::string_view, std::string>>& fields);

}  // namespace torch_tpu::hlo::syntax
