#pragma once

#include <c10/util/FunctionRef.h>

#include <unordered_map>

#include "hlo/function.h"

namespace torch_tpu::hlo {

// Emits copies of another function's instructions into the current function.
class Copier {
 public:
  // Says which values of the current function stand for these values of the other one.
  void Define(const Values& originals, const Values& copies);
  bool Knows(const Value& original) const { return copies_.contains(original.id); }
  const Value& Find(const Value& original) const { return copies_.at(original.id); }
  Values Find(const Values& originals) const;

  void Copy(const Instruction& instruction) { Copy(instruction, Find(instruction.operands)); }
  void Copy(const Instruction& instruction, const Values& operands);

 private:
  std::unordered_map<int, Value> copies_;
};

// Emits the whole of `function` on these arguments, and returns its results.
Values Inline(const Region& function, const Values& arguments);

// Visits the instruction's operands, and every value that its regions use.
void ForEachUse(const Instruction& instruction, c10::function_ref<void(const Value&)> visit);

}  // namespace torch_tpu::hlo
