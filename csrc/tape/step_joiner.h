#pragma once

#include "base/lru.h"
#include "tape/recording.h"

namespace torch_tpu::tape {

// Makes one program of a small training step, from its forward pass through its optimizer. XLA can
// then free each gradient after its use, if the loop deletes the gradients before its next op.
//
// That costs a second compilation of the model, so a step is joined only where it pays: the step
// before had the same shapes, and went from its backward pass to its optimizer with no cut.
class StepJoiner {
 public:
  // All arrays of a small step take at most this part of the device's memory.
  static constexpr int kStepsPerMemory = 16;

  // Both return whether to put off the cut.
  bool OnBackwardEnd(const Recording& recording, int64_t memory_bytes);
  bool OnStepEnd(const Recording& recording);
  // Call it for every cut, after the recording has been divided at `backward_end`.
  void OnCut(Recording& recording);
  // Call it if a second backward pass begins before any optimizer has stepped.
  void OnSecondBackward();

  // Where the cuts that have been put off would have been, or zero.
  int backward_end() const { return backward_end_; }
  int step_end() const { return step_end_; }

 private:
  // What is known of the steps that have the same ops in their forward and backward passes.
  struct Kind {
    enum class State : uint8_t { kNew, kJoinable, kJoined, kNever };
    State state = State::kNew;
    Hash sizes;
  };

  Kind* LatestKind() { return latest_ ? kinds_.Find(*latest_) : nullptr; }

  Lru<Kind> kinds_{64};
  // The ops of the backward pass that ended last, if that step may yet be joined.
  std::optional<Hash> latest_;
  // Whether the next cut is the one at the end of a backward pass or of a step.
  bool ends_backward_ = false;
  bool ends_step_ = false;
  int backward_end_ = 0;
  int step_end_ = 0;
};

// The bytes of all the arrays that the recording reads or writes.
int64_t BytesOf(const Recording& recording);

}  // namespace torch_tpu::tape
