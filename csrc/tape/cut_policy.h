#pragma once

#include <limits>
#include <span>
#include <vector>

#include "tape/recording.h"

namespace torch_tpu::graph {

// Decides where to cut a tape that nobody reads. It looks only at the stream of ops, never at
// time or free memory, so that a loop is cut in the same places every time and hits the cache.
class CutPolicy {
 public:
  // `slots` are those of the op's operands that are on the tape already.
  bool ShouldCutBefore(const Recording& recording, const Kernel& kernel,
                       std::span<const int> slots);
  // Tells that the next node is the first to read `slot`, which came from outside the tape.
  void NoteInput(const Recording& recording, int slot);

 private:
  static constexpr int kNone = std::numeric_limits<int>::max();

  bool StartsIteration(const Recording& recording, const Kernel& kernel,
                       std::span<const int> slots);
  bool PinsTooMuch(const Recording& recording);

  // Per slot: the node that first read it, if it is an input.
  std::vector<int> first_reader_;
  // The earliest node that has come round again.
  int loop_start_ = kNone;
  int64_t unexamined_bytes_ = 0;
};

}  // namespace torch_tpu::graph
