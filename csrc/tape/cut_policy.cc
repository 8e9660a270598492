#include "tape/cut_policy.h"

#include "padding/buckets.h"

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

std::optional<CutReason> CutPolicy::OnOp(const Recording& recording) {
  int earlier_ops = recording.node_count() - 1;
  bool begins_round = false;
  // A cut may have left some ops on the tape, which this policy has yet to see.
  for (; seen_ops_ <= earlier_ops; ++seen_ops_) begins_round = BeginsRound(recording, seen_ops_);

  if (begins_round && earlier_ops >= kLoopOps) return CutReason::kLoop;
  // A loop that reads no weights still comes back to its first op.
  bool is_nearly_full = earlier_ops >= kMostOps - kLoopOps;
  if (is_nearly_full && DoTheSame(recording.nodes.back(), recording.nodes.front())) {
    return CutReason::kLoop;
  }
  return earlier_ops >= kMostOps ? std::optional(CutReason::kLength) : std::nullopt;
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

bool CutPolicy::OnUpload(const Recording& recording, const Type& type) {
  // Moving a model to the device records nothing, and so must not cut its first step.
  if (recording.nodes.empty()) return false;
  if (uploaded_bytes_ > kMostUploadedBytes) return true;
  uploaded_bytes_ += BucketedBytes(type);
  return false;
}

bool CutPolicy::OnEvent(const CutEvent& event) {
  switch (event.reason) {
    case CutReason::kForwardGraphEnds:
      forward_graph_ = event.graph;
      return false;
    case CutReason::kBackwardGraphBegins:
      return forward_graph_ != event.graph;
    case CutReason::kGraphEnds:
      forward_graph_.reset();
      return true;
    default:
      return true;
  }
}

void CutPolicy::Restart() {
  seen_ops_ = 0;
  first_reader_.clear();
  loop_start_ = kNone;
  uploaded_bytes_ = 0;
}

}  // namespace torch_tpu::tape
