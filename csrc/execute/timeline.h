#pragma once

#include <array>
#include <deque>
#include <functional>
#include <mutex>

#include "base/interpreter.h"

namespace torch_tpu::execute {

// The time of one execution, as far as the host can tell: from its launch, or from the end of the
// execution before it, until it is done.
struct Interval {
  int device;
  Clock::time_point begin;
  Clock::time_point end;
  // The launching thread's `ExecutionLabel`, at the launch.
  uint64_t label;
};

// Keeps track of when one device is busy. It has its own lock, because the plugin's threads call
// it.
class Timeline {
 public:
  explicit Timeline(int device) : device_(device) {}

  // Call `Begin` just before a launch, and `End` once that execution is done. `Begin` returns the
  // execution's serial number.
  int64_t Begin();
  void End(uint64_t label);
  // Returns when one of the latest executions ended, or the present if `End` has yet to be called.
  Clock::time_point EndOf(int64_t serial);
  // The share of the last second, from 0 to 1.
  double Utilization();

 private:
  struct Stretch {
    Clock::time_point end;
    Clock::duration busy;
  };

  Clock::time_point BusySince() const { return std::max(launches_.front(), free_since_); }

  int device_;
  std::mutex mutex_;
  std::deque<Stretch> stretches_;
  Clock::time_point free_since_;
  // When the executions that have yet to end were launched.
  std::deque<Clock::time_point> launches_;
  int64_t ended_ = 0;
  std::array<Clock::time_point, 8> latest_ends_;
};

// For a profiler: `listen` gets every execution of every device as it ends. It may be null.
void ListenToExecutions(std::function<void(const Interval&)> listen);
// The profiler's id of the op that this thread is in.
uint64_t& ExecutionLabel();

}  // namespace torch_tpu::execute
