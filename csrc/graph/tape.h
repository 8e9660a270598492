#pragma once

#include <mutex>
#include <span>
#include <thread>

#include "base/lru.h"
#include "graph/cut_policy.h"
#include "graph/executor.h"
#include "graph/planner.h"

namespace torch_tpu::graph {

// A device's ops in program order. A cut runs all of them, so nothing is ever computed twice.
class Tape {
 public:
  struct Operand {
    Data* data;
    // A number takes a slot of its own at every use, so that the wiring never depends on values.
    bool is_number = false;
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

  // For the end of the process: keeps every thread off the devices for good. Returns false if one
  // of
  // them is in use.
  static bool CloseAll();

  explicit Tape(int device);

  // Returns the kernel's results, valid until the next call.
  std::span<const DataRef> Append(const KernelRef& kernel, std::span<const Operand> operands,
                                  bool recomputes);
  // Does what TORCH_TPU_MODE asks for after an op, once its results are in their storages.
  void FinishOp();
  DataRef Number(const c10::Scalar& number, DType dtype, Overflow overflow);

  // Launches what has been recorded, without waiting for it.
  void Cut(const char* reason);
  // Cuts, waits, and raises any error that the device has found.
  void Synchronize(const char* reason);

  Queue& queue() { return executor_.queue(); }
  // While there is one, it gets the recordings and nothing runs.
  std::shared_ptr<Planner>& planner() { return planner_; }
  uint64_t epoch() const { return epoch_; }
  std::thread::id latest_thread() const { return latest_thread_; }

 private:
  int AddSlot(DataRef data);

  std::timed_mutex mutex_;
  int device_;
  // Unique among all tapes.
  uint64_t epoch_;
  std::thread::id latest_thread_;
  Recording recording_;
  CutPolicy policy_;
  Executor executor_;
  std::shared_ptr<Planner> planner_;
  Numbers numbers_;
};

}  // namespace torch_tpu::graph
