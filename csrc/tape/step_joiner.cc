#include "tape/step_joiner.h"

#include <algorithm>
#include <utility>

namespace torch_tpu::tape {
namespace {

// The bytes of the results of the backward pass that are still alive.
int64_t GradientBytes(const Recording& recording) {
  int64_t bytes = 0;
  for (const Node& node : recording.nodes) {
    if (node.phase != Phase::kBackward) continue;
    for (int slot : node.results()) {
      const DataRef& data = recording.slots[slot];
      if (data.use_count() > 1) bytes += data->type().bytes();
    }
  }
  return bytes;
}

// Whether a second compilation is quick, or else saves much memory and is not too slow.
bool IsWorthJoining(const Recording& recording) {
  // These are about one layer and eight layers of a transformer.
  constexpr int kQuickCost = 1024;
  constexpr int kMostCost = 8192;
  constexpr int64_t kLargeGradientBytes = int64_t{16} << 20;
  int64_t cost = 0;
  for (const Node& node : recording.nodes) {
    if (node.recomputes()) return false;
    cost += node.kernel->cost;
  }
  return cost <= kQuickCost ||
         (cost <= kMostCost && GradientBytes(recording) >= kLargeGradientBytes);
}

// `backward()` has to raise the errors that follow from bad values.
bool MayFail(const Recording& recording) {
  auto is_spoiled = [&](const DataRef& data) {
    return data->FaultFor(recording.thread) != nullptr;
  };
  return recording.HasChecksOnDevice() || std::ranges::any_of(recording.slots, is_spoiled);
}

}  // namespace

int64_t BytesOf(const Recording& recording) {
  int64_t bytes = 0;
  for (const DataRef& data : recording.slots) bytes += data->type().bytes();
  return bytes;
}

bool StepJoiner::OnBackwardEnd(const Recording& recording, int64_t memory_bytes) {
  using enum Kind::State;
  latest_.reset();
  // The forward pass has to be on the tape too.
  if (recording.nodes.empty() || recording.nodes[0].phase != Phase::kOther) return false;
  Hash ops;
  Hash sizes;
  for (const Node& node : recording.nodes) {
    ops.Add(node.kernel->op);
    for (const Kernel::Result& result : node.kernel->results)
      sizes.Add(Product(result.type->shape));
  }
  Kind& kind = kinds_[ops];
  if (kind.state == kNew) kind.sizes = sizes;
  // Shapes that change would compile the optimizer again for every bucket. But a job that has had
  // fixed shapes may end each epoch with a smaller batch.
  if (kind.sizes != sizes && kind.state != kJoined) kind.state = kNever;
  if (kind.state == kNever || kind.sizes != sizes) return false;
  if (!IsWorthJoining(recording) || MayFail(recording)) return false;
  if (BytesOf(recording) > memory_bytes / kStepsPerMemory) return false;

  latest_ = ops;
  ends_backward_ = kind.state == kNew;
  if (!ends_backward_) backward_end_ = recording.node_count();
  return !ends_backward_;
}

bool StepJoiner::OnStepEnd(const Recording& recording) {
  ends_step_ = !recording.nodes.empty();
  if (backward_end_ == 0 || recording.HasChecksOnDevice()) return false;
  step_end_ = recording.node_count();
  return true;
}

void StepJoiner::OnSecondBackward() {
  if (Kind* kind = LatestKind()) kind->state = Kind::State::kNever;
}

void StepJoiner::OnCut(Recording& recording) {
  using enum Kind::State;
  Kind* kind = LatestKind();
  int backward_end = std::exchange(backward_end_, 0);
  bool is_whole_step = std::exchange(step_end_, 0) == recording.node_count();
  bool ends_step = std::exchange(ends_step_, false);
  // A step that has blocks needs little memory and compile time as it is.
  if (std::exchange(ends_backward_, false) && recording.ends.size() <= 1) return;
  latest_.reset();
  if (!kind) return;

  if (ends_step && backward_end == 0 && kind->state == kNew) kind->state = kJoinable;
  if (!is_whole_step) return;
  // An optimizer's new state has moved to the front, and is a piece of its own.
  bool makes_state = recording.nodes[0].phase == Phase::kOptimizer;
  bool joins =
      !makes_state && backward_end < recording.node_count() && GradientBytes(recording) == 0;
  // A loop that only now and then looks at its gradients goes on being joined.
  if (joins || kind->state != kJoined) kind->state = joins ? kJoined : kNever;
  if (joins) recording.ends_if_apart = std::exchange(recording.ends, {});
}

}  // namespace torch_tpu::tape
