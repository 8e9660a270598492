#include "padding/dynamism.h"

#include <algorithm>

#include "hlo/reduce.h"
#include "padding/buckets.h"

namespace torch_tpu::padding {
namespace {

using hlo::Instruction;
using hlo::Value;
using hlo::Values;

// The arguments, and the results of all instructions outside the regions that keep exact shapes.
std::vector<const Value*> AllValuesOf(const hlo::Region& function) {
  std::vector<const Value*> values;
  for (const Value& argument : function.arguments) values.push_back(&argument);
  for (const Instruction& instruction : function.instructions) {
    for (const Value& result : instruction.results) values.push_back(&result);
    if (!hlo::IsPaddedLoop(instruction)) continue;
    for (const hlo::Region& region : instruction.regions)
      std::ranges::copy(AllValuesOf(region), std::back_inserter(values));
  }
  return values;
}

bool ConstantsDiffer(const Instruction& a, const Instruction& b) {
  if (const auto* placement = std::any_cast<hlo::Placement>(&a.attributes.details)) {
    return placement->starts != std::any_cast<const hlo::Placement&>(b.attributes.details).starts;
  }
  bool is_constant = a.attributes.details.type() == typeid(ElementBytes);
  return is_constant && a.attributes.text != b.attributes.text;
}

}  // namespace

Hash StructureOf(const hlo::Region& function) {
  Hash structure;
  for (const Value* value : AllValuesOf(function)) {
    structure.Add(value->id).Add(value->rank()).Add(static_cast<uint64_t>(value->dtype()));
  }
  for (const Instruction& instruction : function.instructions) {
    structure.Add(instruction.op);
    for (const Value& operand : instruction.operands) structure.Add(operand.id);
  }
  return structure;
}

Dynamism Dynamism::Poisonous(const hlo::Region& function) {
  // Leave some extents and constants static, so that tests cover ops that mix static and dynamic
  // operands.
  Dynamism dynamism;
  dynamism.scale_ = Scale::kPoisonous;
  for (const Value* value : AllValuesOf(function)) {
    for (int64_t dim = 0; dim < value->rank(); ++dim) {
      if (value->size(dim) % 4 != 0) dynamism.dims_[value->id].insert(dim);
    }
    if (value->id % 2 == 0) dynamism.varying_.insert(value->id);
  }
  dynamism.Identify();
  return dynamism;
}

void Dynamism::AddDifferences(const hlo::Region& a, const hlo::Region& b) {
  std::vector<const Value*> ours = AllValuesOf(a);
  std::vector<const Value*> theirs = AllValuesOf(b);
  for (size_t i = 0; i < ours.size(); ++i) {
    for (int64_t dim = 0; dim < ours[i]->rank(); ++dim) {
      if (ours[i]->size(dim) != theirs[i]->size(dim)) dims_[ours[i]->id].insert(dim);
    }
  }
  for (size_t i = 0; i < a.instructions.size(); ++i) {
    const Instruction& instruction = a.instructions[i];
    if (ConstantsDiffer(instruction, b.instructions[i])) varying_.insert(instruction.results[0].id);
  }
  scale_ = HasOnlySmallIntegerArrays(a) ? Scale::kCoarse : Scale::kFine;
  Identify();
}

// Whether every dynamic value is a small integer array, such as token ids, positions or a mask.
// Those take almost no memory but often get programs of their own, so coarse buckets suit them.
bool Dynamism::HasOnlySmallIntegerArrays(const hlo::Region& function) const {
  constexpr int64_t kMostRows = 128;
  return std::ranges::all_of(AllValuesOf(function), [&](const Value* value) {
    auto found = dims_.find(value->id);
    if (found == dims_.end()) return true;
    const std::set<int64_t>& dims = found->second;
    return c10::isIntegralType(value->dtype(), /*includeBool=*/true) && dims.size() == 1 &&
           Product(hlo::WithSize(value->shape(), *dims.begin(), 1)) <= kMostRows;
  });
}

int64_t Dynamism::Bucket(int64_t size) const {
  if (scale_ == Scale::kPoisonous) return size + 2;
  return scale_ == Scale::kCoarse ? CoarseBucket(size) : FineBucket(size);
}

Layout Dynamism::LayoutOf(const Value& value) const {
  // Positions along a padded dimension are int32, so a very long dimension stays exact.
  constexpr int64_t kLongestPadded = int64_t{1} << 28;
  Layout layout = Exact(value.shape());
  auto found = dims_.find(value.id);
  if (found == dims_.end() || value.numel() == 0) return layout;
  for (int64_t dim : found->second) {
    int64_t size = value.size(dim);
    if (size == 1 || size > kLongestPadded) continue;
    layout[dim] = Axis::Dynamic(size, Bucket(size));
  }
  return layout;
}

bool Dynamism::Varies(const Instruction& instruction) const {
  const std::type_info& details = instruction.attributes.details.type();
  return (details == typeid(hlo::Placement) || details == typeid(ElementBytes)) &&
         varying_.contains(instruction.results[0].id);
}

void Dynamism::Identify() {
  id_ = Hash().Add(static_cast<uint64_t>(scale_)).Add(Dims(varying_.begin(), varying_.end()));
  for (const auto& [value, dims] : dims_) id_.Add(value).Add(Dims(dims.begin(), dims.end()));
}

}  // namespace torch_tpu::padding
