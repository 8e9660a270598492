#pragma once

#include <any>
#include <string>
#include <vector>

#include "base/type.h"

namespace torch_tpu::hlo {

// An array in the function being built. A default Value stands for an absent one.
struct Value {
  int id = -1;
  Type type;
  // A Python number, which yields to tensors when dtypes are promoted.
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
  // What the text was written from, for bucket/ to rebuild the op with other extents.
  std::any details;
  // What follows the op's types, if its source line is known.
  std::string location;
};

// The details of an op that treats every position alike and alone.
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
// The region's instructions, a line each, and the op that returns its results.
std::string Listing(const Region& region, std::string_view return_op);

}  // namespace torch_tpu::hlo
