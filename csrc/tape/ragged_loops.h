#pragma once

#include <set>

#include "tape/recording.h"

namespace torch_tpu::tape {

// Finds the rounds of loops whose sizes follow from values, as over the experts that got tokens.
// The rounds differ in their shapes and in their number, so only as pieces of their own can they
// share programs.
class RaggedLoops {
 public:
  // Returns where the rounds begin, and where each loop's last round ends.
  std::set<int> Bounds(const Recording& recording);

 private:
  // The names of some ops.
  using Ops = std::vector<Hash>;

  void Learn(const Ops& ops);
  // Returns how many of the first ops are a known round, or zero.
  size_t MatchRound(const Ops& ops) const;

  // The ops from the latest begin of a round on. They are a round if like the ones before.
  Ops latest_;
  std::vector<Ops> rounds_;
};

}  // namespace torch_tpu::tape
