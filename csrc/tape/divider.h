#pragma once

#include "tape/blocks.h"
#include "tape/ragged_loops.h"

namespace torch_tpu::tape {

// Divides one thread's recordings into pieces, so that a block of ops that repeats is compiled only
// once. Like the cut policy, it looks at nothing but the ops.
class Divider {
 public:
  // For a tape that is still growing: returns the number of ops up to a boundary between two
  // blocks, or zero. The caller has to cut there.
  int FindBoundary(const Recording& recording);
  // Call it for every cut. It sets the recording's `ends`, and may reorder its nodes. Unless
  // `required_end` is zero, a piece ends there.
  void Divide(Recording& recording, int required_end);

  // Whether the latest cut was made between two blocks.
  bool is_within_blocks() const { return !known_.empty(); }

 private:
  // The rounds that were seen before a cut between two blocks. After that cut, they make pieces
  // however few of them are left.
  std::vector<Round> known_;
  // The ends of the pieces before the boundary that was found last.
  std::vector<int> planned_ends_;
  RaggedLoops ragged_loops_;
};

}  // namespace torch_tpu::tape
