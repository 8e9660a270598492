#pragma once

#include <mutex>
#include <span>

#include "base/lru.h"
#include "execute/executor.h"
#include "tape/cut_policy.h"
#include "tools/planner.h"

namespace torch_tpu::graph {

// A device's ops in program order. A cut runs all of them, so nothing is ever computed twice.
class Tape {
 public:
  struct Operand {
    Data* data;
    // A number takes a slot of its own at every use, so that the wiring never depends on values.
    bool is_scalar = false;
  };

  struct Op {
    const KernelRef& kernel;
    std::span<const Operand> operands;
    // For each result: the value that it replaces in place, and that a fault should bring back, or
    // null. It may be empty.
    std::span<Data* const> previous;
    Phase phase = Phase::kOther;
  };

  // Holds a tape's lock, which also guards the data of every storage on its device.
  class Access {
   public:
    explicit Access(Tape& tape);
    Tape* operator->() const { return tape_; }

   private:
    Tape* tape_;
    std::unique_lock<std::timed_mutex> lock_;
  };

  // Starts the client if need be.
  static Access Lock(int device);

  // For the end of the process: keeps every thread off the devices for good. Returns false if a
  // device is in use.
  static bool CloseAll();

  explicit Tape(int device);

  // Returns the kernel's results, valid until the next call. Throws, and records nothing, if the
  // host can tell that one of the kernel's checks fails.
  std::span<const DataRef> Append(const Op& op);
  // Does what TORCH_TPU_MODE asks for after an op, once its results are in their storages.
  void FinishOp();
  DataRef Number(const c10::Scalar& number, DType dtype, Overflow overflow);

  // Hands what has been recorded to the executor, which may launch it only later.
  void Cut(const char* reason, Discarded discarded = Discarded::kSkipped);
  // Cuts, and gives every value a buffer or a fault. The device may still be filling the buffers.
  void Launch(const char* reason, Discarded discarded = Discarded::kSkipped);
  // Launches and waits for the device, so that every fault is known.
  void Settle(const char* reason, Discarded discarded = Discarded::kSkipped);
  // Settles, and raises a fault of this thread that has not been reported.
  void Synchronize(const char* reason, Discarded discarded = Discarded::kSkipped);
  // Cuts after a backward pass or an optimizer's step, and raises a fault that has reached it. The
  // host waits only if the device has checks to make, or a program to run for the first time.
  void EndPhase(const char* reason);
  // Cuts, and returns whether all work has ended.
  bool Query(const char* reason);
  // Whether the device has checks to make whose verdicts the host has not seen.
  bool has_open_checks() const { return recording_.checks_on_device || executor_.awaits_outcome(); }

  Executor& executor() { return executor_; }
  Queue& queue() { return executor_.queue(); }
  // While there is one, it gets the recordings and nothing runs.
  std::shared_ptr<Planner>& planner() { return planner_; }
  uint64_t epoch() const { return epoch_; }
  ThreadId latest_thread() const { return latest_thread_; }

 private:
  // Makes those of the kernel's checks that the host can, and returns whether any are left.
  bool CheckOnHost(const KernelRef& kernel, std::span<const HostValueRef> operands);
  void CutIfDue(const Op& op);
  int SlotOf(Data& data);

  std::timed_mutex mutex_;
  int device_;
  // Unique among all tapes.
  uint64_t epoch_;
  ThreadId latest_thread_ = 0;
  Recording recording_;
  CutPolicy policy_;
  Executor executor_;
  std::shared_ptr<Planner> planner_;
  RuntimeScalars scalars_;
  // By their ids, the verdicts that the host has found to pass.
  Lru<bool> passed_{256};
};

}  // namespace torch_tpu::graph
