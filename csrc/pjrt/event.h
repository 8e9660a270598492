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
  // Returns whether the work has ended, in success or failure, by then. Ctrl-C ends the wait.
  bool IsReadyBy(Clock::time_point deadline) const;
  // These two throw if the work failed. Ctrl-C ends only the first.
  void Await() const;
  void AwaitToTheEnd() const;
  // `callback` runs on any thread, and must not destroy a buffer: that can wait for the thread.
  void OnReady(std::function<void()> callback) const;

 private:
  // Shared with its callbacks.
  std::shared_ptr<const Owned<PJRT_Event>> event_;
};

}  // namespace torch_tpu::pjrt
