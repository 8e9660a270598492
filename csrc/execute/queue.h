#pragma once

#include <chrono>
#include <deque>
#include <exception>
#include <optional>
#include <vector>

#include "pjrt/executable.h"
#include "tape/data.h"

namespace torch_tpu::graph {

// What an execution takes.
struct Request {
  std::vector<PJRT_Buffer*> arguments;
  // The indices of arguments that the program could donate but must not, in ascending order.
  std::vector<int64_t> kept;
  // How much more memory the outputs need.
  int64_t new_bytes = 0;
  // If there are any, the program's last output holds this many verdicts of checks.
  int verdicts = 0;
};

// An execution that the device has been given.
struct Launched {
  struct Output {
    Output(const DataRef& data, DataRef before) : data(data), before(std::move(before)) {}

    c10::weak_intrusive_ptr<Data> data;
    // For an update in place, the value to go back to. Null if that was donated.
    DataRef before;
  };

  pjrt::Event done;
  // These two are valid once the queue has waited for the execution.
  std::exception_ptr error;
  Dims verdicts;
  std::optional<pjrt::Buffer> verdict_buffer;

  // If the execution fails, these get a fault of this thread. With none, the launcher sees to that.
  std::vector<Output> outputs;
  ThreadId thread = 0;
  bool trains = false;

  // For an execution that needs other processes, which may never come. Waiting for it past the
  // deadline throws `if_late`, and so does every wait after that.
  std::optional<Clock::time_point> deadline;
  std::string if_late;
};

// The executions that a device has yet to be seen to finish.
class Queue {
 public:
  Queue(int device, Faults& faults) : device_(device), faults_(faults) {}

  // Waits until the device can take another execution. A wait takes the buffers from the outputs of
  // an execution that has failed, so `Launch`, which is given buffers, never waits.
  void MakeRoom();
  // Returns the buffers of the program's outputs, and the execution.
  std::pair<std::vector<pjrt::Buffer>, std::shared_ptr<Launched>> Launch(
      const pjrt::Executable& executable, const Request& request);

  // Call it before a wait that has no deadline, such as a download.
  void WaitIfLimited();
  // Waits until at most `limit` executions are unfinished.
  void Wait(size_t limit = 0);

  bool IsEmpty() const { return in_flight_.empty(); }
  // Whether `Wait` would return at once.
  bool IsIdle() const;
  // How many executions have failed after their launch, which leaves errors in buffers.
  int64_t failures() const { return failures_; }

 private:
  void SpoilOutputs(const Launched& failed);

  int device_;
  Faults& faults_;
  int64_t failures_ = 0;
  std::deque<std::shared_ptr<Launched>> in_flight_;
  // The fault of the execution that ended last, if that failed.
  FaultRef latest_failure_;
};

}  // namespace torch_tpu::graph
