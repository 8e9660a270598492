#include "padding/extents.h"

#include <algorithm>

#include "hlo/flops.h"
#include "hlo/shape.h"

namespace torch_tpu::padding {
namespace {

using hlo::Instruction;
using hlo::Value;

// Returns the sizes of the dynamic dimensions among `dims`.
Dims DynamicSizes(const Value& value, const Dims& dims, const Dynamism& dynamism) {
  Dims sizes;
  for (int64_t dim : dims) {
    if (dynamism.Pads(value, dim)) sizes.push_back(value.size(dim));
  }
  return sizes;
}

Dims DynamicSizes(const Value& value, const Dynamism& dynamism) {
  return DynamicSizes(value, Range(0, value.rank()), dynamism);
}

// Adds the dimensions of `merged` that are products of several dimensions of `split`.
void AddMerges(const Value& split, const Value& merged, const Dynamism& dynamism,
               std::vector<Extents::Merge>& merges) {
  bool is_of_indices = c10::isIntegralType(merged.dtype(), /*includeBool=*/false);
  for (const auto& [parts, whole] : ReshapeGroups(split.shape(), merged.shape())) {
    Dims sizes = DynamicSizes(merged, whole, dynamism);
    Dims factors = DynamicSizes(split, parts, dynamism);
    bool is_merge = sizes.size() == 1 && sizes[0] == Product(hlo::Pick(merged.shape(), whole));
    if (is_merge && !factors.empty() && factors != sizes)
      merges.push_back({sizes[0], factors, is_of_indices});
  }
}

void AddGrowth(const Instruction& concatenation, const Dynamism& dynamism,
               std::vector<Extents::Growth>& growths) {
  auto dim = std::any_cast<int64_t>(concatenation.attributes.details);
  auto is_dynamic = [&](const Value& part) { return dynamism.Pads(part, dim); };
  const hlo::Values& parts = concatenation.operands;
  if (!is_dynamic(parts[0]) || std::ranges::count_if(parts, is_dynamic) > 1) return;
  int64_t from = parts[0].size(dim);
  int64_t to = concatenation.results[0].size(dim);
  if (to <= from + 1 + from / 4) growths.push_back({from, to});
}

// `elements` is the result of the slice, or the operand of the pad.
void AddStretches(const Instruction& instruction, const Value& elements, const Dynamism& dynamism,
                  std::vector<Extents::Stretch>& stretches) {
  const Dims& steps = std::any_cast<const hlo::Placement&>(instruction.attributes.details).steps;
  for (int64_t dim = 0; dim < elements.rank(); ++dim) {
    // With a short step, the extent passes through few buckets anyway.
    if (steps[dim] <= kTileHeight || !dynamism.Pads(elements, dim)) continue;
    int64_t count = elements.size(dim);
    stretches.push_back({(count - 1) * steps[dim] + 1, count, steps[dim]});
  }
}

bool AreTokenIds(const Value& argument, const hlo::Region& function) {
  if (argument.rank() != 2 || !c10::isIntegralType(argument.dtype(), /*includeBool=*/false))
    return false;
  return std::ranges::any_of(function.results, [&](const Value& result) {
    return result.rank() == 3 && c10::isFloatingType(result.dtype()) &&
           hlo::Pick(result.shape(), {0, 1}) == argument.shape();
  });
}

// Token ids, positions and masks take almost no memory, but often get programs of their own. So a
// function that pads nothing else has coarse buckets.
bool HasOnlyFewRowsOfIntegers(const std::vector<const Value*>& values, const Dynamism& dynamism) {
  constexpr int64_t kMostRows = 128;
  return std::ranges::all_of(values, [&](const Value* value) {
    Dims sizes = DynamicSizes(*value, dynamism);
    if (sizes.empty()) return true;
    if (!c10::isIntegralType(value->dtype(), /*includeBool=*/true) || sizes.size() > 2)
      return false;
    int64_t rows = value->numel() / Product(sizes);
    if (sizes.size() == 2) rows *= CoarseBucketOfMatrix(std::ranges::min(sizes));
    return rows <= kMostRows;
  });
}

}  // namespace

Extents::Extents(const Layout& layout) {
  for (const Axis& axis : layout) {
    if (axis.factors().size() < 2) continue;
    Dims factors;
    for (const Axis::Factor& factor : axis.factors()) {
      if (factor.is_dynamic) factors.push_back(factor.size);
    }
    merges.push_back({axis.size(), factors, /*is_of_indices=*/false});
  }
}

Extents::Extents(const hlo::Region& function, const Dynamism& dynamism) {
  if (dynamism.is_poisonous()) own_bucket = PoisonousBucket;
  if (dynamism.is_poisonous() || dynamism.empty()) return;

  std::vector<const Value*> values = AllValuesOf(function);
  std::map<Dims, int64_t> largest;
  for (const Value* value : values) {
    int64_t& bytes = largest[DynamicSizes(*value, dynamism)];
    bytes = std::max(bytes, value->type.bytes());
  }
  largest.erase(Dims());
  if (largest.empty()) return;
  for (const auto& [dynamic_sizes, bytes] : largest) {
    arrays.push_back({static_cast<double>(bytes), dynamic_sizes});
    sizes.insert(dynamic_sizes.begin(), dynamic_sizes.end());
  }

  for (const Instruction& instruction : function.instructions) {
    if (instruction.results.empty() || instruction.results[0].numel() == 0) continue;
    if (instruction.op == "stablehlo.concatenate") AddGrowth(instruction, dynamism, growths);
    bool has_fixed_steps = !dynamism.Varies(instruction);
    if (instruction.op == "stablehlo.slice" && has_fixed_steps)
      AddStretches(instruction, instruction.results[0], dynamism, stretches);
    if (instruction.op == "stablehlo.pad" && has_fixed_steps)
      AddStretches(instruction, instruction.operands[0], dynamism, stretches);
    if (instruction.op != "stablehlo.reshape") continue;
    AddMerges(instruction.operands[0], instruction.results[0], dynamism, merges);
    AddMerges(instruction.results[0], instruction.operands[0], dynamism, merges);
  }

  hlo::Flops counted;
  hlo::CountFlops(function, counted);
  flops = counted.once + counted.repeated;
  for (const Value& argument : function.arguments) {
    if (flops > 0 && DynamicSizes(argument, dynamism).empty())
      weight_bytes += static_cast<double>(argument.type.bytes());
    if (AreTokenIds(argument, function) && dynamism.Pads(argument, 1))
      lengths.push_back(argument.size(1));
  }

  if (HasOnlyFewRowsOfIntegers(values, dynamism)) {
    auto is_matrix = [](const Array& array) { return array.sizes.size() == 2; };
    own_bucket = std::ranges::any_of(arrays, is_matrix) ? CoarseBucketOfMatrix : CoarseBucket;
  }
}

}  // namespace torch_tpu::padding
