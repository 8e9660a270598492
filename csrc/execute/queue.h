#pragma once

#include <deque>
#include <exception>
#include <optional>
#include <vector>

#include "execute/background.h"
#include "execute/memory.h"
#include "execute/timeline.h"
#include "execute/timers.h"
#include "pjrt/executable.h"
#include "tape/runner.h"

namespace torch_tpu::execute {

using namespace tape;  // NOLINT(google-build-using-namespace)

// What a launch takes.
struct Request {
  Ticket ticket;
  ThreadId thread;
  pjrt::Executable::Call call;
  // How much more memory the outputs need.
  int64_t new_bytes = 0;
  // If this is above zero, the program's last output holds that many verdicts of checks.
  int verdicts = 0;
};

// One run of a program that the device has been given.
struct Execution {
  struct Output {
    Output(const DataRef& data, DataRef before) : data(data), before(std::move(before)) {}

    c10::weak_intrusive_ptr<Data> data;
    // For an update in place, the value to go back to. It is null if that value was donated.
    DataRef before;
  };

  Ticket ticket;
  ThreadId thread;
  pjrt::Event done;
  // The execution's serial number on the timeline.
  int64_t serial;
  // The memory that the launch has taken.
  int64_t bytes = 0;
  // Set if other ranks have to launch the program too. A wait for it then has a deadline, because
  // they may never do so.
  vote::BallotRef ballot;
  Clock::time_point launched_at = Clock::now();

  // If the execution fails, the queue gives these arrays a fault. With none, the launcher has to do
  // that.
  std::vector<Output> outputs;
  // Whether the program is part of a backward pass or of an optimizer's step.
  bool trains = false;

  // `error` and `verdicts` are valid once the execution has been seen to end.
  bool has_ended = false;
  std::exception_ptr error;
  Dims verdicts;
  std::optional<pjrt::Buffer> verdict_buffer;
};
using ExecutionRef = std::shared_ptr<Execution>;

// The executions that are in flight on one device, oldest first. It is the one place that waits for
// a program, so every such wait has its deadline.
class Queue {
 public:
  Queue(int device, DeviceMutex& mutex, DeviceMemory& memory, Faults& faults,
        Background& background)
      : mutex_(mutex),
        memory_(memory),
        faults_(faults),
        background_(background),
        timeline_(device) {}

  // Returns the buffers of the program's outputs, and the execution. It never waits.
  std::pair<std::vector<pjrt::Buffer>, ExecutionRef> Launch(const pjrt::Executable& executable,
                                                            const Request& request);

  // Removes the executions that have ended, and spoils the outputs of those that have failed.
  void Retire();
  // Both waits release the device's lock while they wait.
  void AwaitOldest();
  void Await(const Work& work);

  bool IsEmpty() const { return in_flight_.empty(); }
  bool IsFull() const;
  bool Has(const Work& work) const;
  bool HasDeadline() const;
  // Throws if the oldest execution has missed its deadline.
  void CheckDeadline() const;

  // How many executions have been launched, and how many of those have been retired.
  int64_t launched() const { return retired_ + std::ssize(in_flight_); }
  int64_t retired() const { return retired_; }
  // How many executions have failed after their launch, which leaves errors in buffers.
  int64_t failures() const { return failures_; }

  Timeline& timeline() { return timeline_; }
  Timers& timers() { return timers_; }

 private:
  pjrt::Executable::Launch Execute(const pjrt::Executable& executable, const Request& request);
  void SpoilOutputs(const Execution& failed);

  DeviceMutex& mutex_;
  DeviceMemory& memory_;
  Faults& faults_;
  Background& background_;
  Timeline timeline_;
  Timers timers_;
  std::deque<ExecutionRef> in_flight_;
  int64_t bytes_in_flight_ = 0;
  int64_t retired_ = 0;
  int64_t failures_ = 0;
  // The fault of the execution that was retired last, if that execution failed.
  FaultRef latest_failure_;
};

}  // namespace torch_tpu::execute
