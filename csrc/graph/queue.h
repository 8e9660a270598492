#pragma once

#include <chrono>
#include <deque>
#include <exception>
#include <optional>
#include <vector>

#include "graph/recording.h"
#include "pjrt/executable.h"

namespace torch_tpu::graph {

// The executions that a device has been given, and the errors that they turn out to have.
class Queue {
 public:
  explicit Queue(int device) : device_(device) {}

  // Returns the buffers of the program's outputs, which need `new_bytes` more memory. `checkers`
  // are the kernels whose checks it makes.
  std::vector<pjrt::Buffer> Launch(const pjrt::Executable& executable,
                                   std::vector<KernelRef> checkers,
                                   const std::vector<PJRT_Buffer*>& arguments,
                                   const std::vector<int64_t>& kept, int64_t new_bytes);

  // The latest execution needs other processes, which may never come. Waiting for it past `timeout`
  // throws `message`, and so does every wait after that.
  void LimitLatest(std::chrono::milliseconds timeout, std::string message);
  // Call it before a wait that has no limit, such as a download.
  void WaitIfLimited();

  bool IsIdle() const;
  // Waits until at most `limit` executions are unfinished.
  void Wait(size_t limit = 0);
  // Throws the first error since the last call, if any.
  void RaisePendingError();
  // Whether an execution has ever failed after its launch, which leaves errors in buffers.
  bool has_failed() const { return has_failed_; }

 private:
  struct Launched {
    std::vector<KernelRef> checkers;
    pjrt::Event done;
    std::optional<pjrt::Buffer> checked;
    Dims pairs;
    std::optional<Clock::time_point> deadline;
    std::string if_late;
  };

  pjrt::Executable::Launch Execute(const pjrt::Executable& executable,
                                   const std::vector<PJRT_Buffer*>& arguments,
                                   const std::vector<int64_t>& kept, int64_t needed_bytes);

  int device_;
  bool has_failed_ = false;
  std::deque<Launched> in_flight_;
  std::exception_ptr pending_error_;
};

}  // namespace torch_tpu::graph
