#include "hlo/rewrites.h"

#include <algorithm>
#include <map>
#include <set>

#include "hlo/elementwise.h"
#include "hlo/linear.h"

namespace torch_tpu::hlo {
namespace {

struct Arithmetic {
  Patterns result = 0;
  // The patterns that the op merges with in its first operand, and in any later operand.
  Patterns first = 0;
  Patterns second = 0;
};

// An exponential is computed with a final multiplication, so it can fuse with a sum as a product
// does. The fused form can overflow differently.
constexpr Patterns kAddend = kProduct | kExponential;
constexpr Patterns kFactor = kConvertedMask | kProductWithConstant;
constexpr Patterns kNeverNegative = kMagnitude | kProduct | kExponential | kPower;

// XLA expands a composite op into other ops, so its result may match any pattern, and its operands
// may merge with any.
constexpr Arithmetic kComposite = {kAnyComputed, kAnyComputed, kAnyComputed};

const std::map<std::string_view, Arithmetic> kArithmetic = {
    {"stablehlo.add", {0, kAddend, kAddend}},
    {"stablehlo.subtract", {0, kAddend, kAddend}},
    // Exponentials or roots merge only if both factors are such, so guarding the first is enough.
    {"stablehlo.multiply", {kProduct, kFactor | kExponential | kRoot, kFactor}},
    {"stablehlo.divide",
     {kQuotient, kQuotient | kConvertedMask,
      kQuotient | kExponential | kPower | kRoot | kConstant}},
    {"stablehlo.maximum", {kMagnitude}},
    {"stablehlo.minimum", {}},
    {"stablehlo.exponential", {kExponential}},
    {"stablehlo.logistic", {kQuotient}},
    {"stablehlo.log", {0, kExponential | kPower | kRoot}},
    {"stablehlo.sqrt", {kRoot, kProduct}},
    {"stablehlo.rsqrt", {kRoot, kQuotient | kPower}},
    {"stablehlo.power", kComposite},
    {"stablehlo.log_plus_one", kComposite},
    {"stablehlo.exponential_minus_one", kComposite},
    {"func.call", kComposite},
    // Other "chlo." ops count as composite, but XLA implements these two directly.
    {"chlo.erf", {}},
    {"chlo.top_k", {}},
};

const std::set<std::string_view> kMoves = {
    "stablehlo.broadcast_in_dim", "stablehlo.concatenate",   "stablehlo.dynamic_slice",
    "stablehlo.gather",           "stablehlo.pad",           "stablehlo.reshape",
    "stablehlo.reverse",          "stablehlo.select",        "stablehlo.slice",
    "stablehlo.transpose",        "sdy.sharding_constraint",
};

// XLA can cancel these ops, or fold them into a fused multiply-add.
const std::set<std::string_view> kTransparent = {
    "stablehlo.abs", "stablehlo.complex", "stablehlo.imag", "stablehlo.negate", "stablehlo.real",
};

// Returns the op as XLA sees it: a matrix product that sums a single term is a multiplication.
std::string_view SimplifiedOp(const Instruction& instruction) {
  const auto* dims = std::any_cast<std::pair<DotDims, DotDims>>(&instruction.attributes.details);
  bool has_one_term =
      dims && Product(Pick(instruction.operands[0].shape(), dims->first.contracting)) == 1;
  return has_one_term ? std::string_view("stablehlo.multiply") : instruction.op;
}

const Arithmetic* FindArithmetic(std::string_view op) {
  if (auto found = kArithmetic.find(op); found != kArithmetic.end()) return &found->second;
  return op.starts_with("chlo.") ? &kComposite : nullptr;
}

bool IsSum(std::string_view op) { return op == "stablehlo.add" || op == "stablehlo.subtract"; }

// Whether the operand is the `a` of `a >= b` or of `b <= a`.
bool IsComparedAsAtLeast(const Instruction& instruction, size_t operand) {
  return instruction.op == "stablehlo.compare" &&
         instruction.attributes.text.ends_with(operand == 0 ? " GE>" : " LE>");
}

// Whether the instruction is a reduction or a scatter that adds.
bool Accumulates(const Instruction& instruction) {
  return std::ranges::any_of(instruction.regions, [](const Region& region) {
    return std::ranges::any_of(region.instructions, IsSum, &Instruction::op);
  });
}

}  // namespace

bool OnlyMoves(const Instruction& instruction) { return kMoves.contains(instruction.op); }

Patterns PatternsOf(const Instruction& instruction, bool has_constant) {
  std::string_view op = SimplifiedOp(instruction);
  if (op == "stablehlo.convert") return IsBool(instruction.operands[0]) ? kConvertedMask : 0;
  // XLA turns the sum of a broadcast value into a multiplication.
  if (op == "stablehlo.reduce" && Accumulates(instruction)) return kProduct;
  if (op == "stablehlo.abs") return kMagnitude;
  if (has_constant && IsSum(op)) return kSumWithConstant;
  if (has_constant && op == "stablehlo.multiply") return kProduct | kProductWithConstant;
  // XLA turns a division by a power of two into a multiplication.
  if (has_constant && op == "stablehlo.divide") return kQuotient | kProduct;
  const Arithmetic* arithmetic = FindArithmetic(op);
  return arithmetic ? arithmetic->result : 0;
}

Use UseOf(const Instruction& instruction, size_t operand, bool has_constant) {
  std::string_view op = SimplifiedOp(instruction);
  if (const Arithmetic* arithmetic = FindArithmetic(op)) {
    Patterns merges = operand == 0 ? arithmetic->first : arithmetic->second;
    if (has_constant && IsSum(op)) merges |= kSumWithConstant;
    // The op may vanish: a constant may be its identity, and max(x, x) is x.
    return {merges, has_constant || op == "stablehlo.maximum" || op == "stablehlo.minimum"};
  }
  if (has_constant && IsComparedAsAtLeast(instruction, operand)) return {kNeverNegative};
  const Value& result = instruction.results[0];
  // XLA may remove a conversion to 32 bits or more, but keeps a rounding to 16 bits or fewer.
  if (op == "stablehlo.convert") return {0, c10::elementSize(result.dtype()) >= 4};
  // Guarding the small update now costs less than guarding the whole array later.
  if (op == "stablehlo.dynamic_update_slice")
    return operand == 0 ? Use{0, true} : Use{kAnyComputed};
  if (instruction.regions.empty()) return {0, OnlyMoves(instruction) || kTransparent.contains(op)};
  bool reduces_nothing =
      op == "stablehlo.reduce" && result.numel() == instruction.operands[0].numel();
  return {Accumulates(instruction) ? kProduct : 0, reduces_nothing};
}

}  // namespace torch_tpu::hlo
