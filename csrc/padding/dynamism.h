#pragma once

#include <map>
#include <set>

#include "hlo/instruction.h"
#include "padding/layout.h"

namespace torch_tpu::padding {

// Returns a hash that is equal for functions that differ at most in their extents, slice and pad
// positions, and constants.
Hash StructureOf(const hlo::Region& function);

// The dimensions, positions and constants that have been seen to differ among functions of one
// structure (see StructureOf). It affects only how often programs are compiled: padding gives
// correct results whatever it says.
class Dynamism {
 public:
  // For tests: marks most of a function as dynamic, and asks for padding (NaN or extreme integers)
  // that would show in any result that it leaked into.
  static Dynamism Poisonous(const hlo::Region& function);

  void AddDifferences(const hlo::Region& a, const hlo::Region& b);

  // The extent that `size` is padded to in this function.
  int64_t Bucket(int64_t size) const;
  // Returns the layout of one of the function's values, with its dynamic dimensions padded.
  Layout LayoutOf(const hlo::Value& value) const;
  // Whether the instruction's constant, or the position at which it slices or pads, has differed.
  bool Varies(const hlo::Instruction& instruction) const;

  bool empty() const { return dims_.empty() && varying_.empty(); }
  bool is_poisonous() const { return scale_ == Scale::kPoisonous; }
  const Hash& id() const { return id_; }

 private:
  enum class Scale : uint8_t { kFine, kCoarse, kPoisonous };

  bool HasOnlySmallIntegerArrays(const hlo::Region& function) const;
  void Identify();

  // `dims_` maps a value's id to its dynamic dimensions. `varying_` holds the id of the first
  // result of each instruction that varies.
  std::map<int, std::set<int64_t>> dims_;
  std::set<int> varying_;
  Scale scale_ = Scale::kFine;
  Hash id_;
};

}  // namespace torch_tpu::padding
