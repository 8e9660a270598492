#pragma once

#include <map>

#include "execute/program.h"
#include "tape/liveness.h"

namespace torch_tpu::execute {

// Gives each fault to the values of a recording that follow from it, and to no others. An update in
// place that follows from a fault does not happen, as if the op at fault had raised at its call.
class Outcomes {
 public:
  Outcomes(Recording& recording, Liveness& liveness, Faults& faults)
      : recording_(recording), liveness_(liveness), faults_(faults) {}

  // Tells, by slot, which updates the programs leave undone by themselves if a check fails.
  void SetGated(std::vector<bool> is_gated) { is_gated_ = std::move(is_gated); }
  // Before a launch: fails the nodes that known faults keep from running, and asks for the rest.
  Demand DemandOf(const Piece& piece);
  // For a node that cannot be compiled or run.
  void Blame(const Node& node, const c10::Error& error);
  // For an error that no one node is known to have caused.
  void BlameAll(std::span<const Node> nodes, const std::exception_ptr& error);
  // After a program has run: `verdicts` are those of the checks that it was asked for.
  void ApplyVerdicts(const Piece& piece, const Demand& demand, const Dims& verdicts);
  // Last of all: gives each tensor whose update did not happen the value that it had before.
  void UndoUpdates();

 private:
  bool FailIfBlocked(const Node& node);
  FaultRef FaultOfOperands(const Node& node) const;
  // Whether the slot is an update in place whose tensor has a good value to go back to.
  bool IsWantedUpdate(int slot) const;
  bool HasWantedUpdate(const Node& node) const;
  FaultRef AddFailedCheck(const Node& node, const hlo::Check& check, int64_t offender);
  // Returns the fault for this node's results, given the one that has reached it.
  FaultRef Adopt(const Node& node, const FaultRef& fault);
  void Fail(const Node& node, const FaultRef& fault);

  Recording& recording_;
  Liveness& liveness_;
  Faults& faults_;
  std::vector<bool> is_gated_;
  // Maps the slot of an update that did not happen to the slot of the last good value before it.
  std::map<int, int> last_good_;
  // Maps a fault that was reported already, or is another thread's, to the one made for this
  // thread.
  std::map<FaultRef, FaultRef> renewed_;
  // Many ops run out of memory at once, and one exception is to tell of them all.
  FaultRef first_blamed_;
};

}  // namespace torch_tpu::execute
