#pragma once

#include <functional>

#include "base/interpreter.h"
#include "pjrt/plugin.h"

namespace torch_tpu::pjrt {

// The completion of asynchronous work.
class Event {
 public:
  Event(Plugin plugin, PJRT_Event* event)
      : event_(std::make_shared<Owned<PJRT_Event>>(plugin, event)) {}

  bool IsReady() const;
  // Waits until the work has ended, in success or failure, or until the deadline. Returns whether
  // it has ended. Ctrl-C interrupts the wait.
  bool IsReadyBy(Clock::time_point deadline) const;
  // Both wait for the work, and throw if it failed. Ctrl-C interrupts Await, but not AwaitToTheEnd.
  void Await() const;
  void AwaitToTheEnd() const;
  // `callback` may run on any thread. It must not destroy a buffer, because the destruction can
  // wait for that same thread.
  void OnReady(std::function<void()> callback) const;

  // These three throw no error of the plugin's. The first and the last return false instead, and
  // `AwaitOutcome` returns the error, or null after a success.
  bool IsKnownReady() const;
  std::exception_ptr AwaitOutcome() const;
  bool TryOnReady(std::function<void()> callback) const;

 private:
  // Pending callbacks share ownership, which keeps the event alive until they have run.
  std::shared_ptr<const Owned<PJRT_Event>> event_;
};

}  // namespace torch_tpu::pjrt
