#pragma once

#include <map>
#include <set>

#include "hlo/instruction.h"
#include "padding/layout.h"

namespace torch_tpu::padding {

// Equal for functions that differ at most in their extents, positions and constants.
Hash FormOf(const hlo::Region& function);

// What has been seen to differ among functions of one form. It is only advice: padding gives the
// right results whatever it says.
class Dynamism {
 public:
  // For tests: most of a function, with padding that would show in any result that it reached.
  static Dynamism Poisonous(const hlo::Region& function);

  void AddDifferences(const hlo::Region& a, const hlo::Region& b);

  // The extent that `size` is padded to in this function.
  int64_t Bucket(int64_t size) const;
  // Of a value of the function.
  Layout LayoutOf(const hlo::Value& value) const;
  // Whether its constant, or where it slices or pads, differs.
  bool Varies(const hlo::Instruction& instruction) const;

  bool empty() const { return dims_.empty() && varying_.empty(); }
  bool is_poisonous() const { return scale_ == Scale::kPoisonous; }
  const Hash& id() const { return id_; }

 private:
  enum class Scale : uint8_t { kFine, kCoarse, kPoisonous };

  bool IsBookkeeping(const hlo::Region& function) const;
  void Identify();

  // By the id of a value, and of an instruction's first result.
  std::map<int, std::set<int64_t>> dims_;
  std::set<int> varying_;
  Scale scale_ = Scale::kFine;
  Hash id_;
};

}  // namespace torch_tpu::padding
