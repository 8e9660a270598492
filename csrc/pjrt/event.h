#pragma once

#include <c10/util/SmallVector.h>

#include <functional>
#include <mutex>

#include "base/interpreter.h"
#include "pjrt/plugin.h"

namespace torch_tpu::pjrt {

// The completion of asynchronous work, on one chip or on several.
class Event {
 public:
  // An event with no work is ready.
  Event() = default;
  Event(Plugin plugin, PJRT_Event* event) { Add(plugin, event); }

  // Both make this event wait for more work.
  void Add(Plugin plugin, PJRT_Event* event);
  void Add(const Event& other);
  // The first wait that sees the work succeed calls `finish` before it returns.
  void FinishWith(std::function<void()> finish);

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
  struct Finish {
    std::function<void()> run;
    std::once_flag once;
  };

  // Pending callbacks share ownership, which keeps a part alive until they have run.
  c10::SmallVector<std::shared_ptr<const Owned<PJRT_Event>>, 1> parts_;
  std::shared_ptr<Finish> finish_;
};

}  // namespace torch_tpu::pjrt
