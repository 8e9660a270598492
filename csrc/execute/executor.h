#pragma once

#include "execute/flush.h"

namespace torch_tpu::graph {

// Turns recordings into executions on one device, in order. A flush that has to wait for the device
// stays pending, so that the host can go on recording meanwhile. No call here throws a fault.
class Executor {
 public:
  explicit Executor(int device) : state_(device) {}

  // Call `Finish` first. Ctrl-C loses nothing: the flush then stays pending.
  void Run(Recording recording, Discarded discarded);
  // Goes on with the pending flush, if the device has got that far.
  void Poll() {
    if (pending_ && pending_->waits_for_device() && queue().IsIdle()) Advance(Waiting::kNo);
  }
  // Afterwards, every value of the earlier recordings has a buffer or a fault.
  void Finish() {
    if (pending_) Advance(Waiting::kYes);
  }

  bool has_pending() const { return pending_ != nullptr; }
  bool awaits_outcome() const { return pending_ && pending_->awaits_outcome(); }

  Queue& queue() { return state_.queue; }
  Faults& faults() { return state_.faults; }
  ProgramCache& programs() { return state_.programs; }

 private:
  void Advance(Waiting waiting);

  ExecutorState state_;
  std::unique_ptr<Flush> pending_;
};

}  // namespace torch_tpu::graph
