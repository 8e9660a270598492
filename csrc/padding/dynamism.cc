#include "padding/dynamism.h"

#include <algorithm>
#include <istream>
#include <ostream>

#include "hlo/reduce.h"

namespace torch_tpu::padding {
namespace {

using hlo::Instruction;
using hlo::Value;
using hlo::Values;

// The instructions outside the regions that keep exact shapes.
std::vector<const Instruction*> AllInstructionsOf(const hlo::Region& function) {
  std::vector<const Instruction*> instructions;
  for (const Instruction& instruction : function.instructions) {
    instructions.push_back(&instruction);
    if (!hlo::IsPaddedLoop(instruction)) continue;
    for (const hlo::Region& region : instruction.regions)
      std::ranges::copy(AllInstructionsOf(region), std::back_inserter(instructions));
  }
  return instructions;
}

// The details of a constant are its bytes, either of one element or of a table.
bool HasBytes(const Instruction& instruction) {
  const std::type_info& details = instruction.attributes.details.type();
  return instruction.op == "stablehlo.constant" &&
         (details == typeid(ElementBytes) || details == typeid(std::string));
}

bool ConstantsDiffer(const Instruction& a, const Instruction& b) {
  if (const auto* ours = std::any_cast<hlo::Placement>(&a.attributes.details)) {
    const auto& theirs = std::any_cast<const hlo::Placement&>(b.attributes.details);
    return ours->starts != theirs.starts || ours->steps != theirs.steps;
  }
  if (const auto* ours = std::any_cast<hlo::Window>(&a.attributes.details)) {
    const auto& theirs = std::any_cast<const hlo::Window&>(b.attributes.details);
    return std::tie(ours->sizes, ours->strides, ours->dilations, ours->low) !=
           std::tie(theirs.sizes, theirs.strides, theirs.dilations, theirs.low);
  }
  return HasBytes(a) && a.attributes.text != b.attributes.text;
}

}  // namespace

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

Hash StructureOf(const hlo::Region& function) {
  Hash structure;
  for (const Value* value : AllValuesOf(function)) {
    structure.Add(value->id).Add(value->rank()).Add(static_cast<uint64_t>(value->dtype()));
  }
  for (const Instruction* instruction : AllInstructionsOf(function)) {
    structure.Add(instruction->op);
    for (const Value& operand : instruction->operands) structure.Add(operand.id);
  }
  return structure;
}

Dynamism Dynamism::Poisonous(const hlo::Region& function) {
  // Leave some extents and constants static, so that tests cover ops that mix static and dynamic
  // operands.
  Dynamism dynamism;
  dynamism.is_poisonous_ = true;
  for (const Value* value : AllValuesOf(function)) {
    for (int64_t dim = 0; dim < value->rank(); ++dim) {
      if (value->size(dim) % 4 != 0) dynamism.dims_.emplace(value->id, dim);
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
      if (ours[i]->size(dim) != theirs[i]->size(dim)) dims_.emplace(ours[i]->id, dim);
    }
  }
  std::vector<const Instruction*> firsts = AllInstructionsOf(a);
  std::vector<const Instruction*> seconds = AllInstructionsOf(b);
  for (size_t i = 0; i < firsts.size(); ++i) {
    if (ConstantsDiffer(*firsts[i], *seconds[i])) varying_.insert(firsts[i]->results[0].id);
  }
  Identify();
}

void Dynamism::Add(const Dynamism& other) {
  dims_.insert(other.dims_.begin(), other.dims_.end());
  varying_.insert(other.varying_.begin(), other.varying_.end());
  Identify();
}

bool Dynamism::Pads(const Value& value, int64_t dim) const {
  int64_t size = value.size(dim);
  return size > 1 && size <= kLongestPadded && dims_.contains({value.id, dim}) && value.numel() > 0;
}

Layout Dynamism::LayoutOf(const Value& value, const BucketOf& bucket_of) const {
  Layout layout = Exact(value.shape());
  for (int64_t dim = 0; dim < value.rank(); ++dim) {
    if (Pads(value, dim)) layout[dim] = Axis::Dynamic(value.size(dim), bucket_of(value.size(dim)));
  }
  return layout;
}

Hash Dynamism::HashFixedExtents(const hlo::Region& function) const {
  Hash hash;
  for (const Value* value : AllValuesOf(function)) {
    for (int64_t dim = 0; dim < value->rank(); ++dim) {
      if (!dims_.contains({value->id, dim})) hash.Add(value->size(dim));
    }
  }
  return hash;
}

bool Dynamism::Varies(const Instruction& instruction) const {
  const std::type_info& details = instruction.attributes.details.type();
  bool is_placed = details == typeid(hlo::Placement) || details == typeid(hlo::Window);
  return (is_placed || HasBytes(instruction)) && varying_.contains(instruction.results[0].id);
}

void Dynamism::Identify() {
  id_ = Hash();
  if (empty() && !is_poisonous_) return;
  id_.Add(is_poisonous_).Add(Dims(varying_.begin(), varying_.end()));
  for (auto [value, dim] : dims_) id_.Add(value).Add(dim);
}

std::ostream& operator<<(std::ostream& stream, const Dynamism& dynamism) {
  stream << dynamism.dims_.size() << ' ' << dynamism.varying_.size();
  for (auto [value, dim] : dynamism.dims_) stream << ' ' << value << ' ' << dim;
  for (int value : dynamism.varying_) stream << ' ' << value;
  return stream;
}

std::istream& operator>>(std::istream& stream, Dynamism& dynamism) {
  size_t dims = 0, varying = 0;
  stream >> dims >> varying;
  int value = 0;
  int64_t dim = 0;
  for (; dims > 0 && stream >> value >> dim; --dims) dynamism.dims_.emplace(value, dim);
  for (; varying > 0 && stream >> value; --varying) dynamism.varying_.insert(value);
  dynamism.Identify();
  return stream;
}

}  // namespace torch_tpu::padding
