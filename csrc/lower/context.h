#pragma once

#include <set>
#include <string>
#include <vector>

#include "hlo/check.h"
#include "lower/op.h"

namespace torch_tpu::lower {

// The state of the op that is being lowered on this thread. Lowerings mostly use it through the
// functions below.
struct Context {
  static Context*& Current();

  std::string op_name;
  // The result types according to PyTorch's meta function, if the op has one in C++.
  std::vector<Type> result_types;
  Precision precision = Precision::kHighest;
  bool first_is_contiguous = false;

  Value seed;
  Value counter;
  int64_t draws = 0;

  std::vector<Check> checks;
  // The verdict of each check.
  Values verdicts;
  // The StableHLO text of the functions that the lowering calls.
  std::set<std::string> libraries;
  // True if the program is being exported, and so may run on another plugin.
  bool is_exporting = false;

  // The value that ReadSize asks for on the first pass, and the answer that it gets on the second.
  Value wanted_size;
  std::optional<int64_t> size;
};

// Returns the type that PyTorch gives to a result. The op must have a C++ meta function.
const Type& ResultType(size_t index = 0);

Precision MatmulPrecision();
// Whether the op's first tensor is contiguous. Strides hardly ever matter to a lowering.
bool IsFirstContiguous();

// Returns fresh uint32 or uint64 random bits from the op's generator.
Value DrawBits(const Dims& shape, DType dtype = DType::UInt32);

// Returns the value of a scalar that the result's shape depends on, such as the count in `nonzero`.
// On the first pass it throws. The device then computes the scalar, and the lowering runs again.
int64_t ReadSize(const Value& size);

// Raises unless all of `x` is within [low, high]: at the call if the host knows `x`, and otherwise
// when a result is read. "{}" in the message stands for the offending value.
void CheckRange(const Value& x, int64_t low, int64_t high, const std::string& message,
                Check::Raises raises = Check::Raises::kRuntimeError);
void CheckAll(const Value& condition, const std::string& message);

enum class Negative : bool { kRejected, kWraps };

// Checks that `index` is valid for a dimension of `size` elements, and converts it to
// IndexDType(size).
Value CheckedIndex(const Value& index, int64_t size, Negative negative = Negative::kRejected,
                   Check::Raises raises = Check::Raises::kIndexError);

}  // namespace torch_tpu::lower
