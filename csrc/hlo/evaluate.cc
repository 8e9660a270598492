#include "hlo/evaluate.h"

#include <algorithm>
#include <bit>
#include <map>
#include <unordered_map>
#include <unordered_set>

#include "hlo/reduce.h"

namespace torch_tpu::hlo {
namespace {

using Operator = IntArray::Operator;
using Operands = std::vector<IntArray>;
using Step = IntArray (*)(const Instruction&, const Operands&);

// Computes in unsigned integers, so that overflow wraps around as it does in XLA.
template <typename Function>
int64_t Wrapping(int64_t a, int64_t b) {
  return static_cast<int64_t>(Function()(static_cast<uint64_t>(a), static_cast<uint64_t>(b)));
}

template <typename Function>
int64_t Signed(int64_t a, int64_t b) {
  return Function()(a, b);
}

int64_t Negate(int64_t a, int64_t /*unused*/) { return Wrapping<std::minus<>>(0, a); }

int64_t Divide(int64_t a, int64_t b) {
  if (b == 0) return -1;
  return b == -1 ? Negate(a, a) : a / b;
}

int64_t Remainder(int64_t a, int64_t b) {
  if (b == 0) return a;
  return b == -1 ? 0 : a % b;
}

// Returns the instruction's function on elements, or null if it is not elementwise arithmetic. A
// unary op gets its operand twice.
Operator OperatorOf(const Instruction& instruction) {
  static const auto& operators = *new std::map<std::string, Operator>{
      {"stablehlo.add", Wrapping<std::plus<>>},
      {"stablehlo.subtract", Wrapping<std::minus<>>},
      {"stablehlo.multiply", Wrapping<std::multiplies<>>},
      {"stablehlo.divide", Divide},
      {"stablehlo.remainder", Remainder},
      {"stablehlo.and", Signed<std::bit_and<>>},
      {"stablehlo.or", Signed<std::bit_or<>>},
      {"stablehlo.xor", Signed<std::bit_xor<>>},
      {"stablehlo.maximum", [](int64_t a, int64_t b) { return std::max(a, b); }},
      {"stablehlo.minimum", [](int64_t a, int64_t b) { return std::min(a, b); }},
      {"stablehlo.negate", Negate},
      {"stablehlo.abs", [](int64_t a, int64_t b) { return a < 0 ? Negate(a, b) : a; }},
      {"stablehlo.not", [](int64_t a, int64_t /*unused*/) { return ~a; }},
  };
  static const auto& comparisons = *new std::map<std::string, Operator>{
      {" EQ>", Signed<std::equal_to<>>}, {" NE>", Signed<std::not_equal_to<>>},
      {" LT>", Signed<std::less<>>},     {" LE>", Signed<std::less_equal<>>},
      {" GT>", Signed<std::greater<>>},  {" GE>", Signed<std::greater_equal<>>},
  };
  if (instruction.op == "stablehlo.not" && instruction.results[0].dtype() == DType::Bool) {
    return [](int64_t a, int64_t /*unused*/) { return 1 - a; };
  }
  if (instruction.op == "stablehlo.compare") {
    for (const auto& [direction, compare] : comparisons) {
      if (instruction.attributes.text.ends_with(direction)) return compare;
    }
  }
  auto found = operators.find(instruction.op);
  return found == operators.end() ? nullptr : found->second;
}

// Returns the function that the region of a reduction or a scatter computes. Returns null unless
// the region overwrites, or is a single op on its arguments.
Operator CombinerOf(const Instruction& instruction) {
  const auto& [arguments, steps, results] = instruction.regions[0];
  if (steps.empty() && results[0].id == arguments[1].id) {
    return [](int64_t /*old*/, int64_t update) { return update; };
  }
  bool is_one_op = steps.size() == 1 && steps[0].results[0].id == results[0].id &&
                   std::ranges::equal(steps[0].operands, arguments, {}, &Value::id, &Value::id);
  return is_one_op ? OperatorOf(steps[0]) : nullptr;
}

template <typename T>
const T& DetailsOf(const Instruction& instruction) {
  return std::any_cast<const T&>(instruction.attributes.details);
}

const Dims& ShapeOf(const Instruction& instruction) { return instruction.results[0].shape(); }

// If a reduce_window is a scan, such as a cumulative sum, returns the dimension that it scans.
std::optional<int64_t> ScannedDim(const Instruction& instruction) {
  const auto& window = DetailsOf<Window>(instruction);
  const Dims& shape = instruction.operands[0].shape();
  Dims ones(shape.size(), 1), zeros(shape.size(), 0);
  if (window.strides != ones || window.dilations != ones || window.high != zeros) return {};
  for (int64_t dim = 0; dim < std::ssize(shape); ++dim) {
    if (window.sizes == WithSize(ones, dim, shape[dim]) &&
        window.low == WithSize(zeros, dim, shape[dim] - 1)) {
      return dim;
    }
  }
  return {};
}

// Returns the window of a dynamic slice or update, whose starts are its last operands. The starts
// are clamped so that the window fits, as in XLA.
Placement WindowAt(const Operands& operands, const Dims& sizes) {
  Placement placement{{}, Dims(sizes.size(), 1)};
  for (size_t dim = 0; dim < sizes.size(); ++dim) {
    int64_t start = operands[operands.size() - sizes.size() + dim][0];
    int64_t last = operands[0].shape()[dim] - sizes[dim];
    placement.starts.push_back(std::clamp<int64_t>(start, 0, last));
  }
  return placement;
}

IntArray RunIota(const Instruction& instruction, const Operands& /*none*/) {
  auto dim = DetailsOf<int64_t>(instruction);
  int64_t size = ShapeOf(instruction)[dim];
  return IntArray({size}, Range(0, size)).Broadcast(ShapeOf(instruction), {dim});
}

IntArray RunConcatenate(const Instruction& instruction, const Operands& parts) {
  const Dims& shape = ShapeOf(instruction);
  auto dim = DetailsOf<int64_t>(instruction);
  IntArray joined(shape, {0});
  Placement placement{Dims(shape.size(), 0), Dims(shape.size(), 1)};
  for (const IntArray& part : parts) {
    joined = std::move(joined).Overlay(part, placement);
    placement.starts[dim] += part.shape()[dim];
  }
  return joined;
}

IntArray RunArithmetic(const Instruction& instruction, const Operands& x) {
  return x.front().Combine(x.back(), OperatorOf(instruction));
}

const std::map<std::string, Step>& Steps() {
  using Op = const Instruction&;
  using In = const Operands&;
  static const auto& steps = *new std::map<std::string, Step>{
      {"stablehlo.constant",
       [](Op op, In) {
         return IntArray::Read(op.results[0].type, DetailsOf<ElementBytes>(op).data());
       }},
      {"stablehlo.iota", RunIota},
      {"stablehlo.convert", [](Op, In x) { return x[0]; }},
      {"stablehlo.select", [](Op, In x) { return x[0].Select(x[1], x[2]); }},
      {"stablehlo.reshape", [](Op op, In x) { return x[0].Reshape(ShapeOf(op)); }},
      {"stablehlo.broadcast_in_dim",
       [](Op op, In x) { return x[0].Broadcast(ShapeOf(op), DetailsOf<Dims>(op)); }},
      {"stablehlo.transpose", [](Op op, In x) { return x[0].Transpose(DetailsOf<Dims>(op)); }},
      {"stablehlo.reverse", [](Op op, In x) { return x[0].Reverse(DetailsOf<Dims>(op)); }},
      {"stablehlo.slice",
       [](Op op, In x) { return x[0].Slice(DetailsOf<Placement>(op), ShapeOf(op)); }},
      {"stablehlo.dynamic_slice",
       [](Op op, In x) { return x[0].Slice(WindowAt(x, ShapeOf(op)), ShapeOf(op)); }},
      {"stablehlo.dynamic_update_slice",
       [](Op, In x) { return IntArray(x[0]).Overlay(x[1], WindowAt(x, x[1].shape())); }},
      {"stablehlo.pad",
       [](Op op, In x) {
         return x[1].Reshape(ShapeOf(op)).Overlay(x[0], DetailsOf<Placement>(op));
       }},
      {"stablehlo.concatenate", RunConcatenate},
      {"stablehlo.reduce",
       [](Op op, In x) { return x[0].Reduce(DetailsOf<Dims>(op), x[1][0], CombinerOf(op)); }},
      {"stablehlo.reduce_window",
       [](Op op, In x) { return x[0].Scan(ScannedDim(op).value_or(0), CombinerOf(op)); }},
      {"stablehlo.gather",
       [](Op op, In x) { return x[0].Gather(DetailsOf<Dims>(op), x[1], ShapeOf(op)); }},
      {"stablehlo.scatter",
       [](Op op, In x) { return x[0].Scatter(DetailsOf<Dims>(op), x[1], x[2], CombinerOf(op)); }},
  };
  return steps;
}

// Returns the function that runs the instruction on the host, or null if there is none.
Step StepOf(const Instruction& instruction) {
  if (OperatorOf(instruction)) return RunArithmetic;
  auto found = Steps().find(instruction.op);
  if (found == Steps().end() || instruction.results.size() != 1) return nullptr;
  if (instruction.op == "stablehlo.constant" && instruction.results[0].rank() > 0) return nullptr;
  if (instruction.op == "stablehlo.reduce_window" && !ScannedDim(instruction)) return nullptr;
  return instruction.regions.empty() || CombinerOf(instruction) ? found->second : nullptr;
}

Hash IdOf(const Region& function, const Derivation& derivation) {
  std::unordered_map<int, Hash> ids;
  auto with_type = [](Hash id, const Value& value) {
    return id.Add(value.shape()).Add(static_cast<uint64_t>(value.dtype()));
  };
  for (size_t i = 0; size_t index : derivation.arguments) {
    const Value& argument = function.arguments[index];
    ids[argument.id] = with_type(Hash().Add(i++), argument);
  }
  for (size_t index : derivation.instructions) {
    const Instruction& instruction = function.instructions[index];
    Hash id = Hash().Add(instruction.op).Add(instruction.attributes.text);
    for (const Value& operand : instruction.operands) id.Add(ids.at(operand.id));
    if (!instruction.regions.empty()) id.Add(std::bit_cast<uintptr_t>(CombinerOf(instruction)));
    ids[instruction.results[0].id] = with_type(id, instruction.results[0]);
  }
  return ids.at(function.results[derivation.result].id);
}

}  // namespace

std::optional<Derivation> Derive(const Region& function, size_t result) {
  // Leave large arrays, such as a mask for every pair of tokens, to the device, which is far
  // faster.
  constexpr int64_t kMostComputedElements = int64_t{1} << 24;
  if (!IntArray::Supports(function.results[result].dtype())) return std::nullopt;

  Derivation derivation{result};
  std::unordered_set<int> needed = {function.results[result].id};
  auto is_needed = [&](const Value& value) { return needed.contains(value.id); };
  for (size_t i = function.instructions.size(); i-- > 0;) {
    const Instruction& instruction = function.instructions[i];
    if (std::ranges::none_of(instruction.results, is_needed)) continue;
    bool is_free = instruction.op == "stablehlo.reshape";
    if (!is_free && instruction.results[0].numel() > kMostComputedElements) return std::nullopt;
    for (const Value& operand : instruction.operands) {
      if (!IntArray::Supports(operand.dtype())) return std::nullopt;
      needed.insert(operand.id);
    }
    if (!StepOf(instruction)) return std::nullopt;
    derivation.instructions.push_back(i);
  }
  std::ranges::reverse(derivation.instructions);
  for (size_t i = 0; i < function.arguments.size(); ++i) {
    if (is_needed(function.arguments[i])) derivation.arguments.push_back(i);
  }
  derivation.id = IdOf(function, derivation);
  return derivation;
}

IntArray Evaluate(const Region& function, const Derivation& derivation,
                  const std::vector<IntArray>& arguments) {
  std::unordered_map<int, IntArray> values;
  for (size_t i = 0; i < arguments.size(); ++i) {
    values[function.arguments[derivation.arguments[i]].id] = arguments[i];
  }
  for (size_t index : derivation.instructions) {
    const Instruction& instruction = function.instructions[index];
    Operands operands;
    for (const Value& operand : instruction.operands) operands.push_back(values.at(operand.id));
    const Value& result = instruction.results[0];
    IntArray computed = StepOf(instruction)(instruction, operands);
    bool only_moves = instruction.op == "stablehlo.reshape";
    values[result.id] = only_moves ? computed : computed.Wrapped(result.dtype());
  }
  return values.at(function.results[derivation.result].id);
}

}  // namespace torch_tpu::hlo
