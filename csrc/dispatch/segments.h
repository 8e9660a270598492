// A loop over experts often sorts its tokens, reads how many each expert got, and then slices the
// tokens by those counts. The slices reach us as plain views. This file recognizes them by the
// counts that the thread has read, so that each round of the loop can be a program of its own.
//
// A wrong guess can cost compilations and launches, but never changes a result.
#pragma once

#include "base/lru.h"
#include "tape/recording.h"
#include "trace/call.h"

namespace torch_tpu::dispatch {

// The rows from `start` on, of an array that has `total` rows.
struct Segment {
  int64_t total;
  int64_t start;
  int64_t count;

  Hash id() const { return Hash().Add(total).Add(start).Add(count); }
};

// What one thread knows of segments.
class Segments {
 public:
  static Segments& OfThisThread();

  // Call it for each tensor that has been copied to the host. A vector of integers may hold the
  // counts of segments, or their ends.
  void OnRead(const at::Tensor& host);
  // Returns whether one of the call's operands is a segment.
  bool OnCall(const trace::Call& call, tape::Phase phase);
  // Call it for each op that is recorded. If a call has moved on to another segment since the last
  // op, returns that segment's count.
  std::optional<int> TakeNewRound() { return std::exchange(new_round_, std::nullopt); }

  // Whether a loop has gone through segments of just these counts.
  bool WereVisited(const Dims& counts);

 private:
  // One reading of the latest vector.
  struct Partition {
    // Where each segment begins, and where the last one ends.
    Dims bounds;
    // A loop takes the segments in order, and has got this far.
    int64_t reached = 0;
  };

  std::optional<Segment> Find(const at::Tensor& tensor, tape::Phase phase);
  bool Visit(const Segment& segment);

  std::vector<Partition> partitions_;
  // The backward pass meets these again, long after their counts were read.
  Lru<bool> visited_{size_t{1} << 15};
  Hash round_;
  std::optional<int> new_round_;
};

}  // namespace torch_tpu::dispatch
