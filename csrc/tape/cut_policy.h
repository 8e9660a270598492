#pragma once

#include <limits>
#include <vector>

#include "tape/cut_reason.h"
#include "tape/divider.h"
#include "tape/step_joiner.h"

namespace torch_tpu::tape {

// Decides where one tape is cut. It sees only its own thread's ops and events, and never looks at
// the time or at free memory. So a loop is cut in the same places in every round, and finds its
// programs in the cache.
class CutPolicy {
 public:
  // A cut that takes this many ops off the tape.
  struct Cut {
    int count;
    CutReason reason;
  };

  // A tape this long is cut between two repeated blocks, so that the device can start. If it has
  // none, it is cut as soon as a loop begins its next round.
  static constexpr int kLoopOps = 1024;
  static constexpr int kMostOps = 5 * kLoopOps;
  // Each cut of a tape with collectives takes a vote among the ranks, so such a tape grows until
  // its backward pass ends.
  static constexpr int kMostOpsWithCollectives = 64 * kLoopOps;
  // An optimizer's ops can be put in a good order only if they are all in one recording.
  static constexpr int kMostOptimizerOps = 256 * kLoopOps;
  // A tape keeps the uploads that it reads, even after their tensors have been deleted. They may
  // take this part of the device's memory.
  static constexpr int kUploadsPerMemory = 64;

  // Call it after every op.
  std::optional<Cut> OnOp(const Recording& recording);
  // Call it before every upload.
  std::optional<Cut> OnUpload(const Recording& recording, const Type& type, int64_t memory_bytes);
  // Returns how many ops to cut, which may be zero. Null means that the event is to be ignored.
  // With `memory_bytes` of zero, no step is small enough to be joined.
  std::optional<int> OnEvent(const CutEvent& event, const Recording& recording,
                             int64_t memory_bytes);
  // Call it after every cut, with the ops that have left the tape. It divides them into pieces.
  void OnCut(Recording& recording);

 private:
  static constexpr int kNone = std::numeric_limits<int>::max();

  static bool AwaitsVote(const Recording& recording) {
    return recording.collectives > 0 && recording.node_count() < kMostOpsWithCollectives;
  }
  // Returns the cut that has been put off to join a step, if there is one.
  std::optional<Cut> PutOffCut() const;
  // Notes which inputs the node is the first to read, and returns whether it begins a loop's round.
  bool BeginsRound(const Recording& recording, int index);

  Divider divider_;
  StepJoiner joiner_;
  // How long the tape was at the latest search for blocks, and at the latest one for a loop.
  int searched_ops_ = 0;
  int seen_ops_ = 0;
  // By slot: the node that first read it, if it comes from outside the tape.
  std::vector<int> first_reader_;
  // The earliest node that has been seen to repeat.
  int loop_start_ = kNone;
  int64_t uploaded_bytes_ = 0;
  // The compiled graph that ran last, if its backward pass may join its forward pass's program.
  std::optional<uint64_t> forward_graph_;
};

}  // namespace torch_tpu::tape
