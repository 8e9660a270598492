#pragma once

#include <mutex>
#include <span>
#include <thread>

#include "base/lru.h"
#include "graph/cut_policy.h"
#include "graph/executor.h"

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
    explicit Access(Tape& tape) : tape_(&tape), lock_(tape.mutex_) {}
    Tape* operator->() const { return tape_; }

   private:
    Tape* tape_;
    std::unique_lock<std::mutex> lock_;
  };

  // Starts the client if need be.
  static Access Lock(int device);

  explicit Tape(int device) : device_(device), executor_(device), numbers_(device) {}

  // Returns the kernel's results, valid until the next call.
  std::span<const DataRef> Append(const KernelRef& kernel, std::span<const Operand> operands,
                                  bool recomputes);
  // Does what TORCH_TPU_MODE asks for after an op, once its results are in their storages.
  void FinishOp();
  DataRef Number(const c10::Scalar& number, DType dtype, Overflow overflow);

  // Launches what has been recorded, without waiting for it.
  void Cut();
  // Cuts, waits, and raises any error that the device has found.
  void Synchronize();

  Queue& queue() { return executor_.queue(); }
  uint64_t epoch() const { return epoch_; }
  std::thread::id latest_thread() const { return latest_thread_; }

 private:
  int AddSlot(DataRef data);

  std::mutex mutex_;
  int device_;
  uint64_t epoch_ = 1;
  std::thread::id latest_thread_;
  Recording recording_;
  CutPolicy policy_;
  Executor executor_;
  Numbers numbers_;
};

}  // namespace torch_tpu::graph
