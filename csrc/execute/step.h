#pragma once

#include "execute/donation.h"
#include "execute/proposal.h"

namespace torch_tpu::execute {

// Runs one piece of a recording as one program: finds or compiles it, launches it, and reads its
// outcome. The step is held in two cases:
//
// - A program that donates buffers is launched once the executions before its flush have ended.
//   Otherwise a failure in a backward pass would destroy the weights that the optimizer has
//   donated.
// - A program that makes checks, or that has never run, has to end before its results are used.
class Step {
 public:
  Step(Shared& shared, FlushValues& values, const Piece& piece);

  // Throws if the program cannot compile or run.
  // A piece with collectives needs the proposal that the ranks have agreed on.
  Obstacle Advance(Proposal* proposal);

  const Piece& piece() const { return piece_; }
  const Demand& demand() const { return demand_; }
  // Null until the program has been found or compiled.
  const Program* program() const { return compiled_.program.get(); }
  const CompilationRef& compilation() const { return compilation_; }
  const std::vector<int>& donated_slots() const { return donated_slots_; }

  bool needs_compiling() const { return !demand_.IsEmpty() && !program(); }
  bool is_launched() const { return execution_ != nullptr; }
  // Whether an execution has failed since the step was made, which may change what it can compute.
  bool is_stale() const { return !execution_ && known_failures_ != shared_.queue.failures(); }

 private:
  Obstacle Compile();
  Obstacle TryLaunch(Proposal* proposal);
  void Launch(Donation donation, int launch_id);
  void TellQueueOfOutputs();
  void ReadOutcome();

  Shared& shared_;
  FlushValues& values_;
  const Piece& piece_;
  Demand demand_;
  int64_t known_failures_;
  CompilationRef compilation_;
  Compiled compiled_;
  // How many executions the queue has to have retired before the step's outcome is known.
  int64_t held_until_ = 0;
  ExecutionRef execution_;
  std::vector<int> donated_slots_;
};

}  // namespace torch_tpu::execute
