#pragma once

#include <functional>
#include <initializer_list>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "hlo/elementwise.h"
#include "hlo/linear.h"

// How a lowering is declared. It is a function whose parameters follow the op's schema (trailing
// ones may be left out), and whose parameter types say how each argument is passed:
//
//   Value, Optional, Values   a tensor; a Python scalar passed here becomes a runtime scalar
//   RuntimeScalar, Factor     a runtime scalar that takes no part in type promotion
//   any other type            a constant, so that each new value compiles a new program
//
// A constant is an int64_t, double, bool, DType, Dims, std::string or c10::Scalar, or a
// std::optional of one.
//
// A lowering returns the op's fresh results, then the new values of the arguments that it mutates.
//
// A lowering need not explain bad input. If it throws, the op goes to the CPU's kernel, which
// raises PyTorch's own error, or else computes the result as a counted fallback.
namespace torch_tpu::lower {

using namespace hlo;  // NOLINT(google-build-using-namespace)

using Optional = std::optional<Value>;

struct RuntimeScalar : Value {};

// A coefficient such as `alpha`. It is undefined when it is 1, so that Times emits no
// multiplication.
struct Factor : Value {
  Value Times(const Value& x) const { return defined() ? x * Convert(*this, x.dtype()) : x; }
};

// A parameter that the lowering has no use for.
struct Unused {};

using Argument = std::variant<std::monostate, Value, Values, c10::Scalar, Dims, std::vector<double>,
                              std::string>;
using Arguments = std::vector<Argument>;

enum class Binding : uint8_t { kConstant, kOperand, kScalar, kFactor };

// The dtypes that an op accepts in its first tensor.
enum DTypes : uint8_t {
  kBools = 1,
  kInts = 2,
  kHalves = 4,
  kWideFloats = 8,
  kComplexes = 16,
  // Float8 and the wider unsigned integers, which PyTorch stores but hardly computes with.
  kExotics = 32,
  kFloats = kHalves | kWideFloats,
  kInexact = kFloats | kComplexes,
  kIntegral = kBools | kInts,
  kReals = kInts | kFloats,
  kOrdered = kBools | kReals,
  kNumbers = kReals | kComplexes,
  kAll = kBools | kNumbers,
  kStorable = kAll | kExotics,
};
void RequireDType(DType dtype, int accepted);

// How to choose the strides of an op's results, if PyTorch has no C++ meta function to give them.
enum class Strides : uint8_t { kContiguous, kPointwise, kLikeFirst, kMemoryFormat, kColumnMajor };

// What the layers above need to know about an op, beyond its schema. Most ops need none of it.
struct Traits {
  Strides strides = Strides::kContiguous;
  // The indices of the arguments that the op mutates although its schema does not say so.
  std::vector<size_t> hidden_writes;
  // PyTorch raises if a tensor that the op writes shares memory with one that it reads.
  bool forbids_overlap = false;
  // The op may write to an expanded tensor, several of whose elements have one address.
  bool writes_expanded = false;
  // An out= tensor may have another dtype than the result, as it may for every pointwise op.
  bool casts_out = false;
  bool takes_complex32 = false;
  // The op concatenates its list, so parts of a long list may be concatenated beforehand.
  bool joins_list = false;
  // If the index is a single mask and the value is a scalar, the lowering gets the mask itself
  // rather than the positions where it is true.
  bool selects_by_mask = false;
  // PyTorch's meta function disagrees with the op's real kernels: always, or if `index` is empty.
  bool has_wrong_meta = false;
  bool meta_fails_on_empty_index = false;
};

struct Lowering {
  template <typename Function>
  Lowering(Function function);  // NOLINT(google-explicit-constructor)

  std::function<Values(const Arguments&)> call;
  std::vector<Binding> bindings;
};

struct Op {
  // The names of ATen overloads, separated by spaces, or the whole schema of an op that this
  // backend defines. The in-place and out= forms are derived from the functional one.
  std::string names;
  int dtypes;
  Lowering lowering;
  Traits traits;
};

// Defining a Table at namespace scope registers its ops.
struct Table {
  Table(std::initializer_list<Op> ops);
};
std::vector<Op>& AllOps();

#define TPU_REQUIRE(condition) TORCH_CHECK(condition, "expected " #condition)

}  // namespace torch_tpu::lower

#include "lower/op_adapter.h"  // IWYU pragma: export
