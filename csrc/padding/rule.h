// A rule does to padded values what one kind of StableHLO op does to exact ones. If a rule cannot
// handle the padding of a dimension, it crops that dimension first.
#pragma once

#include <initializer_list>
#include <string_view>

#include "padding/padded.h"

namespace torch_tpu::padding {

using Paddeds = std::vector<Padded>;

// An instruction that is being rewritten.
struct Rewriting {
  const Instruction& instruction;
  Paddeds operands;
  const AddTable& add_table;
  // The layout that the last result should have, in the dimensions that no operand determines.
  Layout wanted;
  // True if the instruction's positions, window or constant vary, and so must become runtime
  // scalars.
  bool varies;
  // One function per region of the instruction, which emits a copy of that region.
  std::vector<RegionBody> bodies;

  template <typename T>
  const T& Details() const {
    return std::any_cast<const T&>(instruction.attributes.details);
  }
  DType dtype() const { return instruction.results.back().dtype(); }

  // Emits the instruction again with the same attributes, but on `inputs`, and with results of the
  // given layout or types.
  Paddeds Repeat(const Values& inputs, const Layout& layout) const;
  Values Repeat(const Values& inputs, const std::vector<Type>& results) const;
};

Values ValuesOf(const Paddeds& values);
Paddeds InLayout(const Values& values, const Layout& layout);
Layout PickAxes(const Layout& layout, const Dims& dims);
Layout JoinAxes(Layout first, const Layout& second);

using Rule = Paddeds (*)(Rewriting& op);

// Defining a Rules object at namespace scope registers its rules.
struct Rules {
  Rules(std::initializer_list<std::pair<std::string_view, Rule>> rules);
};

// Returns the rule for an instruction, or null if the op needs exact shapes.
Rule FindRule(const Instruction& instruction);

}  // namespace torch_tpu::padding
