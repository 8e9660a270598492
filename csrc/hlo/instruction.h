#pragma once

#include <any>
#include <string>
#include <vector>

#include "base/type.h"

namespace torch_tpu::hlo {

// An array in the function being built. A default-constructed Value is undefined, and stands for an
// absent tensor.
struct Value {
  int id = -1;
  Type type;
  // True for a Python scalar, which has lower priority than tensors in type promotion.
  bool weak = false;

  bool defined() const { return id >= 0; }
  const Dims& shape() const { return type.shape; }
  DType dtype() const { return type.dtype; }
  int64_t rank() const { return std::ssize(type.shape); }
  int64_t numel() const { return Product(type.shape); }
  // A negative `dim` counts from the end.
  int64_t size(int64_t dim) const { return type.shape.at(dim < 0 ? dim + rank() : dim); }
};
using Values = std::vector<Value>;

std::vector<Type> TypesOf(const Values& values);

struct Attributes {
  std::string text;
  // The attributes in structured form, such as the permutation of a transpose. Padding rules,
  // guards and the host evaluator read this instead of parsing `text`.
  std::any details;
  // The MLIR location, "loc(...)", or empty if the op's source line is not known.
  std::string location;
};

// The details of an elementwise op. They only mark it as one.
struct Elementwise {};

struct Instruction;

// The body of a function, a reduction, a sort or a loop.
struct Region {
  Values arguments;
  std::vector<Instruction> instructions;
  Values results;
};

struct Instruction {
  std::string op;
  Values operands;
  Values results;
  Attributes attributes;
  std::vector<Region> regions;
};

std::string Declaration(const Value& value);
std::string TypeList(const Values& values);
// Returns the text of the region's instructions, followed by a `return_op` of its results.
std::string Listing(const Region& region, std::string_view return_op);

}  // namespace torch_tpu::hlo
