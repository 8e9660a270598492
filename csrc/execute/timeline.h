#pragma once

#include <functional>

#include "base/interpreter.h"

// When devices are busy, as far as the host can tell: from a launch, or the end of the one before
// it, until it is done.
namespace torch_tpu::graph {

struct Execution {
  int device;
  Clock::time_point begin;
  Clock::time_point end;
  // That of the launching thread, at the launch.
  uint64_t label;
};

// Call it just before a launch. Call what it returns once that is done, on any thread.
std::function<void()> BeginExecution(int device);

// The share of the last second, from 0 to 1.
double Utilization(int device);

// For a profiler: `listen` gets every execution as it ends. It may be null.
void ListenToExecutions(std::function<void(const Execution&)> listen);
uint64_t& ExecutionLabel();

}  // namespace torch_tpu::graph
