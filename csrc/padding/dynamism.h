#pragma once

#include <iosfwd>
#include <map>
#include <set>

#include "hlo/instruction.h"
#include "padding/buckets.h"
#include "padding/layout.h"

namespace torch_tpu::padding {

// Positions along a padded dimension are int32, so a longer dimension than this stays exact.
constexpr int64_t kLongestPadded = int64_t{1} << 28;

// The arguments, and the results of all instructions outside the regions that keep exact shapes.
std::vector<const hlo::Value*> AllValuesOf(const hlo::Region& function);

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
  // Adds all that has been seen to differ among other functions of the same structure.
  void Add(const Dynamism& other);

  // Whether this dimension of one of the function's values is padded.
  bool Pads(const hlo::Value& value, int64_t dim) const;
  // Returns the layout of one of the function's values, with its dynamic dimensions padded.
  Layout LayoutOf(const hlo::Value& value, const BucketOf& bucket_of) const;
  // Returns a hash of the function's extents that have not been seen to differ.
  Hash HashFixedExtents(const hlo::Region& function) const;
  // Whether the instruction's constant has differed, or the positions at which it slices or pads.
  bool Varies(const hlo::Instruction& instruction) const;

  bool empty() const { return dims_.empty() && varying_.empty(); }
  bool is_poisonous() const { return is_poisonous_; }
  const Hash& id() const { return id_; }

  friend std::ostream& operator<<(std::ostream& stream, const Dynamism& dynamism);
  friend std::istream& operator>>(std::istream& stream, Dynamism& dynamism);

 private:
  void Identify();

  // `dims_` holds a value's id with each of its dynamic dimensions. `varying_` holds the id of the
  // first result of each instruction that varies.
  std::set<std::pair<int, int64_t>> dims_;
  std::set<int> varying_;
  bool is_poisonous_ = false;
  Hash id_;
};

}  // namespace torch_tpu::padding
