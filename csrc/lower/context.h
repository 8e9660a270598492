#pragma once

#include <set>
#include <string>
#include <vector>

#include "hlo/check.h"
#include "lower/op.h"

namespace torch_tpu::lower {

// What a lowering can ask of its surroundings, beyond its arguments.
struct Context {
  static Context*& Current();

  std::string op_name;
  // From PyTorch's meta function, if the op has one in C++.
  std::vector<Type> result_types;
  Precision precision = Precision::kHighest;
  bool first_is_contiguous = false;

  Value seed;
  Value counter;
  int64_t draws = 0;

  std::vector<Check> checks;
  // The verdict of each check.
  Values checked;
  // The text of functions that are called.
  std::set<std::string> libraries;
  // The program will not run on this plugin.
  bool is_exporting = false;

  // The question that ReadSize asks on the first pass, and its answer on the second.
  Value wanted_size;
  std::optional<int64_t> size;
};

// The type that PyTorch gives to a result. Only for ops with a C++ meta function.
const Type& ResultType(size_t index = 0);

Precision MatmulPrecision();
// Of the op's first tensor. Strides hardly ever matter to a lowering.
bool IsFirstContiguous();

// Fresh uint32 or uint64 bits from the op's generator.
Value DrawBits(const Dims& shape, DType dtype = DType::UInt32);

// Reads one number that the result's shape depends on. The lowering stops here while the device
// computes it, and then starts again.
int64_t ReadSize(const Value& size);

// Raises unless all of `x` is within [low, high]: at the call if the host knows `x`, and otherwise
// when a result is read. "{}" in the message stands for the offending value.
void CheckRange(const Value& x, int64_t low, int64_t high, const std::string& message,
                Check::Raises raises = Check::Raises::kRuntimeError);
void CheckAll(const Value& condition, const std::string& message);

enum class Negative : bool { kRejected, kWraps };

// Checks indices into `size` elements, and narrows them to the dtype that suits that size.
Value CheckedIndex(const Value& index, int64_t size, Negative negative = Negative::kRejected,
                   Check::Raises raises = Check::Raises::kIndexError);

}  // namespace torch_tpu::lower
