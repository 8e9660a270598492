// A rule does on padded values what one kind of StableHLO op does on exact ones. Where it cannot
// handle the padding of a dimension, it crops that.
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
  // What its last result should come out as, in those dimensions that no operand settles.
  Layout wanted;
  // Its positions or its constant have to stay out of the program's text.
  bool varies;
  // Emit the instruction's regions anew.
  std::vector<RegionBody> bodies;

  template <typename T>
  const T& Details() const {
    return std::any_cast<const T&>(instruction.attributes.details);
  }
  DType dtype() const { return instruction.results.back().dtype(); }

  // The same op with the same attributes, on other operands and with results in this layout.
  Paddeds Repeat(const Values& inputs, const Layout& layout) const;
  Values Repeat(const Values& inputs, const std::vector<Type>& results) const;
};

Values ValuesOf(const Paddeds& values);
Paddeds InLayout(const Values& values, const Layout& layout);
Layout PickAxes(const Layout& layout, const Dims& dims);
Layout JoinAxes(Layout first, const Layout& second);

using Rule = Paddeds (*)(Rewriting& op);

// Defining one adds its rules.
struct Rules {
  Rules(std::initializer_list<std::pair<std::string_view, Rule>> rules);
};

// Null for an op that needs exact shapes.
Rule FindRule(const Instruction& instruction);

}  // namespace torch_tpu::padding
