#pragma once

#include <span>

#include "base/sharding.h"
#include "hlo/instruction.h"

namespace torch_tpu::sharding {

// A large array that has to move between chips.
struct Resharding {
  Type type;
  Sharding from;
  Sharding to;

  // Whether some chip needs elements that it does not have. Splitting a whole array is free.
  bool MovesElements() const;
  std::string Spelling() const;
};

struct Propagated {
  hlo::Values results;
  std::vector<Sharding> shardings;
  std::vector<Resharding> reshardings;
  // Whether the emitted ops differ from the function's own.
  bool is_changed = false;
};

// Follows the shardings of a function's arguments through its ops. It emits the function on
// `arguments`, with constraints around the ops whose strategy XLA should not choose.
//
// XLA could propagate shardings too, but would tell them only after compiling. Knowing them before
// lets all programs of a step compile at once, and lets a plan do without the chips.
Propagated Propagate(const hlo::Region& function, const hlo::Values& arguments,
                     std::span<const Sharding> shardings, bool trains);

}  // namespace torch_tpu::sharding
