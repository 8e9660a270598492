#include "tape/cut_policy.h"

#include "padding/buckets.h"
#include "tape/overlap.h"

namespace torch_tpu::tape {
namespace {

// Shapes do not count, because they may change from round to round.
bool DoTheSame(const Node& a, const Node& b) {
  return a.kernel->op == b.kernel->op && a.kernel->structure == b.kernel->structure &&
         a.phase == b.phase;
}

int64_t BucketedBytes(Type type) {
  for (int64_t& size : type.shape) size = padding::FineBucket(size);
  return type.bytes();
}

}  // namespace

std::optional<CutPolicy::Cut> CutPolicy::OnOp(const Recording& recording) {
  int earlier_ops = recording.node_count() - 1;
  Phase phase = recording.nodes.back().phase;
  bool is_second_backward = joiner_.backward_end() > 0 && joiner_.step_end() == 0 &&
                            (phase == Phase::kBackward || phase == Phase::kRecomputation);
  if (is_second_backward) joiner_.OnSecondBackward();
  if (is_second_backward || joiner_.step_end() > 0) return PutOffCut();
  if (earlier_ops < kLoopOps) return std::nullopt;
  auto before_this_op = [&](CutReason reason) { return std::optional(Cut{earlier_ops, reason}); };
  if (phase == Phase::kOptimizer) {
    return earlier_ops >= kMostOptimizerOps ? before_this_op(CutReason::kLength) : std::nullopt;
  }
  if (std::optional<Cut> cut = PutOffCut()) return cut;
  if (AwaitsVote(recording)) return std::nullopt;
  if (earlier_ops >= searched_ops_ + kLoopOps) {
    searched_ops_ = earlier_ops;
    if (int count = divider_.FindBoundary(recording)) return Cut{count, CutReason::kBlock};
  }

  bool begins_round = false;
  for (; seen_ops_ <= earlier_ops; ++seen_ops_) begins_round = BeginsRound(recording, seen_ops_);
  // After a cut between two layers, the next layers all read the same mask from outside the tape.
  if (begins_round && !divider_.is_within_blocks()) return before_this_op(CutReason::kLoop);
  // A loop that reads no weights still comes back to its first op.
  bool is_nearly_full = earlier_ops >= kMostOps - kLoopOps;
  if (is_nearly_full && DoTheSame(recording.nodes.back(), recording.nodes.front())) {
    return before_this_op(CutReason::kLoop);
  }
  return earlier_ops >= kMostOps ? before_this_op(CutReason::kLength) : std::nullopt;
}

// A model's layers repeat their ops too, but only a loop repeats them on the same weights.
bool CutPolicy::BeginsRound(const Recording& recording, int index) {
  const Node& node = recording.nodes[index];
  // The slots that were added since the last node's results are this node's new inputs.
  first_reader_.resize(node.first_result, index);
  first_reader_.resize(node.first_result + node.result_count(), kNone);
  for (int slot : recording.OperandsOf(node)) {
    int reader = first_reader_[slot];
    if (reader < index && reader <= loop_start_ && DoTheSame(recording.nodes[reader], node)) {
      loop_start_ = reader;
      return true;
    }
  }
  return false;
}

std::optional<CutPolicy::Cut> CutPolicy::PutOffCut() const {
  if (joiner_.step_end() > 0) return Cut{joiner_.step_end(), CutReason::kOptimizerSteps};
  if (joiner_.backward_end() > 0) return Cut{joiner_.backward_end(), CutReason::kBackwardEnds};
  return std::nullopt;
}

std::optional<CutPolicy::Cut> CutPolicy::OnUpload(const Recording& recording, const Type& type,
                                                  int64_t memory_bytes) {
  // Moving a model to the device records nothing, and so must not cut its first step.
  if (recording.nodes.empty()) return std::nullopt;
  if (std::optional<Cut> cut = PutOffCut()) return cut;
  if (uploaded_bytes_ > memory_bytes / kUploadsPerMemory) {
    return Cut{recording.node_count(), CutReason::kUploads};
  }
  uploaded_bytes_ += BucketedBytes(type);
  return std::nullopt;
}

std::optional<int> CutPolicy::OnEvent(const CutEvent& event, const Recording& recording,
                                      int64_t memory_bytes) {
  auto all_unless = [&](bool is_ignored) {
    return is_ignored ? std::nullopt : std::optional(recording.node_count());
  };
  switch (event.reason) {
    case CutReason::kBackwardEnds:
      return all_unless(!PutOffCut() && joiner_.OnBackwardEnd(recording, memory_bytes));
    case CutReason::kOptimizerSteps:
      return all_unless(joiner_.OnStepEnd(recording));
    case CutReason::kStepMayFail:
      if (std::optional<Cut> cut = PutOffCut()) return cut->count;
      return std::nullopt;
    case CutReason::kForwardGraphEnds:
      forward_graph_ = event.graph;
      return std::nullopt;
    case CutReason::kBackwardGraphBegins:
      return all_unless(forward_graph_ == event.graph || AwaitsVote(recording));
    case CutReason::kGraphEnds:
      forward_graph_.reset();
      return all_unless(AwaitsVote(recording));
    case CutReason::kGraphBegins:
      return all_unless(AwaitsVote(recording));
    case CutReason::kHostsMeet:
      return all_unless(recording.collectives == 0);
    default:
      return recording.node_count();
  }
}

void CutPolicy::OnCut(Recording& recording) {
  divider_.Divide(recording, joiner_.backward_end());
  MoveEndsForOverlap(recording);
  joiner_.OnCut(recording);
  searched_ops_ = 0;
  seen_ops_ = 0;
  first_reader_.clear();
  loop_start_ = kNone;
  uploaded_bytes_ = 0;
}

}  // namespace torch_tpu::tape
