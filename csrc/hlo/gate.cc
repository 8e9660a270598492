#include "hlo/gate.h"

#include <span>
#include <unordered_map>
#include <unordered_set>

#include "hlo/check.h"
#include "hlo/elementwise.h"
#include "hlo/shape.h"

namespace torch_tpu::hlo {
namespace {

bool WritesPart(const Instruction& instruction) {
  return instruction.op == "stablehlo.scatter" ||
         instruction.op == "stablehlo.dynamic_update_slice";
}

class GatedEmitter {
 public:
  GatedEmitter(const Region& function, const Values& arguments, Value passes)
      : function_(function), passes_(std::move(passes)) {
    Define(function.arguments, arguments);
    for (const Instruction& instruction : function.instructions) {
      for (const Value& result : instruction.results) producers_[result.id] = &instruction;
    }
  }

  Values Run(std::map<size_t, Value> previous, size_t verdicts) {
    // Gate the writes themselves where possible. A select between the old and the new state of a
    // whole array, such as a KV cache, would make XLA copy the array.
    std::erase_if(previous, [&](const auto& update) {
      return GateWrites(function_.results[update.first], update.second);
    });
    std::unordered_set<int> verdict_ids;
    for (const Value& verdict : std::span(function_.results).last(verdicts)) {
      verdict_ids.insert(verdict.id);
    }

    for (const Instruction& instruction : function_.instructions) {
      Repeat(instruction);
      int id = instruction.results[0].id;
      if (verdict_ids.contains(id)) passes_ = passes_ & HasPassed(values_.at(id));
    }
    Values results = Find(function_.results);
    for (const auto& [index, old] : previous) results[index] = Select(passes_, results[index], old);
    return results;
  }

 private:
  // If `result` is `old` after some partial writes, marks those writes for gating and returns true.
  bool GateWrites(const Value& result, const Value& old) {
    auto producer = producers_.find(result.id);
    if (producer == producers_.end()) return values_.at(result.id).id == old.id;
    const Instruction& instruction = *producer->second;
    if (!WritesPart(instruction) && instruction.op != "stablehlo.reshape") return false;
    if (!GateWrites(instruction.operands[0], old)) return false;
    if (WritesPart(instruction)) gated_writes_.insert(&instruction);
    return true;
  }

  // Returns a second operand that makes the write do nothing if a check has failed. A scatter gets
  // the index -1, which it drops, and a slice update gets the old contents of the slice.
  Value GatedSecondOperand(const Instruction& write, const Values& operands) const {
    if (write.op == "stablehlo.scatter") return Select(passes_, operands[1], -1);
    Values starts(operands.begin() + 2, operands.end());
    return Select(passes_, operands[1], DynamicSlice(operands[0], starts, operands[1].shape()));
  }

  void Repeat(const Instruction& instruction) {
    Function& function = Function::Current();
    Values operands = Find(instruction.operands);
    if (gated_writes_.contains(&instruction)) {
      operands[1] = GatedSecondOperand(instruction, operands);
    }
    std::vector<Region> regions;
    regions.reserve(instruction.regions.size());
    for (const Region& region : instruction.regions) {
      regions.push_back(function.BuildRegion(TypesOf(region.arguments), [&](const Values& inputs) {
        Define(region.arguments, inputs);
        for (const Instruction& inner : region.instructions) Repeat(inner);
        return Find(region.results);
      }));
    }
    Define(instruction.results,
           function.Emit(instruction.op, operands, TypesOf(instruction.results),
                         instruction.attributes, std::move(regions)));
  }

  void Define(const Values& originals, const Values& copies) {
    for (size_t i = 0; i < originals.size(); ++i) values_[originals[i].id] = copies[i];
  }

  Values Find(const Values& originals) const {
    Values copies;
    for (const Value& original : originals) copies.push_back(values_.at(original.id));
    return copies;
  }

  const Region& function_;
  // Whether the checks so far have passed.
  Value passes_;
  std::unordered_map<int, const Instruction*> producers_;
  std::unordered_set<const Instruction*> gated_writes_;
  std::unordered_map<int, Value> values_;
};

}  // namespace

Values EmitGated(const Region& function, const Values& arguments,
                 const std::map<size_t, Value>& previous, size_t verdicts, const Value& passes) {
  return GatedEmitter(function, arguments, passes).Run(previous, verdicts);
}

}  // namespace torch_tpu::hlo
