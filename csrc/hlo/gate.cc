#include "hlo/gate.h"

#include <span>
#include <unordered_map>
#include <unordered_set>

#include "hlo/check.h"
#include "hlo/copier.h"
#include "hlo/elementwise.h"
#include "hlo/shape.h"

namespace torch_tpu::hlo {
namespace {

class GatedEmitter {
 public:
  GatedEmitter(const Region& function, const Values& arguments, Value passes)
      : function_(function), passes_(std::move(passes)) {
    copier_.Define(function.arguments, arguments);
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
      Values operands = copier_.Find(instruction.operands);
      if (gated_writes_.contains(&instruction)) {
        operands[1] = GatedSecondOperand(instruction, operands);
      }
      copier_.Copy(instruction, operands);
      const Value& result = instruction.results[0];
      if (verdict_ids.contains(result.id)) passes_ = passes_ & HasPassed(copier_.Find(result));
    }
    Values results = copier_.Find(function_.results);
    for (const auto& [index, old] : previous) results[index] = Select(passes_, results[index], old);
    return results;
  }

 private:
  // If `result` is `old` after some partial writes, marks those writes for gating and returns true.
  bool GateWrites(const Value& result, const Value& old) {
    auto producer = producers_.find(result.id);
    if (producer == producers_.end()) return copier_.Find(result).id == old.id;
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

  const Region& function_;
  // Whether the checks so far have passed.
  Value passes_;
  std::unordered_map<int, const Instruction*> producers_;
  std::unordered_set<const Instruction*> gated_writes_;
  Copier copier_;
};

}  // namespace

bool WritesPart(const Instruction& instruction) {
  return instruction.op == "stablehlo.scatter" ||
         instruction.op == "stablehlo.dynamic_update_slice";
}

Values EmitGated(const Region& function, const Values& arguments,
                 const std::map<size_t, Value>& previous, size_t verdicts, const Value& passes) {
  return GatedEmitter(function, arguments, passes).Run(previous, verdicts);
}

}  // namespace torch_tpu::hlo
