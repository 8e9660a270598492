#pragma once

#include <c10/util/flat_hash_map.h>

#include "tape/recording.h"

namespace torch_tpu::tape {

// A place in the stream of one thread's ops on one device.
struct Position {
  ThreadId thread = kNoThread;
  // How many ops of the stream come before the place.
  uint64_t ops = 0;
};

// A call of a kernel, about to be recorded.
struct Op {
  struct Operand {
    Data* data;
    // A runtime scalar takes a new slot at every use, so that the wiring never depends on values.
    bool is_scalar = false;
  };

  const KernelRef& kernel;
  std::span<const Operand> operands;
  // For each result: the value that it replaces in place, and that a fault should bring back, or
  // null. The span is empty if the op updates nothing.
  std::span<Data* const> previous;
  Phase phase = Phase::kOther;
  // Whether the op belongs to a forward pass of training.
  bool trains = false;
  bool checks_on_device = false;
  bool ends_piece = false;
  CollectiveRef collective;
  bool is_detached = false;
  std::optional<int> segment_rows;
};

// The ops that one thread has called on one device, and that have not been cut yet.
class Tape {
 public:
  explicit Tape(ThreadId thread) { recording_.thread = thread; }

  // Returns the kernel's results, valid until the next call. No operand may be on another tape.
  std::span<const DataRef> Append(const Op& op);
  // Takes the first `count` ops off the tape, and gives their results a new ticket.
  Recording Cut(int count, bool is_between_blocks = false);

  const Recording& recording() const { return recording_; }
  ThreadId thread() const { return recording_.thread; }
  int size() const { return recording_.node_count(); }
  // How many ops have to be cut to compute this slot.
  int OpsUpTo(int slot) const;

  Position begin() const { return {thread(), cut_ops_}; }
  Position end() const { return {thread(), cut_ops_ + size()}; }
  // The place of the latest op, or of the next one if the tape is empty.
  Position latest() const { return {thread(), cut_ops_ + std::max(size() - 1, 0)}; }
  // Whether the place is on the tape, or would be but for cuts between blocks. Those cuts must not
  // change how later ops are recorded, or else the later blocks would differ from the earlier ones.
  bool IsRecent(Position position) const {
    return position.thread == thread() && position.ops >= old_ops_;
  }

 private:
  int SlotOf(Data& data);
  // Records again a node that a cut has left over.
  void CarryOver(const Recording& old, const Node& node);

  Recording recording_;
  // The slots of the arrays that come from outside the tape, apart from runtime scalars.
  ska::flat_hash_map<const Data*, int> input_slots_;
  uint64_t cut_ops_ = 0;
  uint64_t old_ops_ = 0;
};

}  // namespace torch_tpu::tape
