#pragma once

#include <ATen/ThreadLocalState.h>

#include <deque>
#include <mutex>
#include <thread>

#include "base/interpreter.h"
#include "distributed/transport.h"

namespace torch_tpu::distributed {

// The asynchronous calls of a group whose transport blocks. They run in their order, on the first
// thread that waits for one. If none has done so after a moment, a thread of the backlog's own
// does.
//
// Most callers, such as DDP, wait at once. Their ops then stay on their own tapes.
class Backlog : public std::enable_shared_from_this<Backlog> {
 public:
  Completion Add(std::function<void()> run);
  // Runs all calls so far. Throws the error of one that nobody else will ask about.
  void Drain();
  // Runs the calls that this thread has made in any group. Their errors stay with their groups.
  static void RunCallsOfThisThread();

 private:
  struct Call {
    std::function<void()> run;
    at::ThreadLocalState state;
    std::thread::id thread = std::this_thread::get_id();
    Clock::time_point added_at = Clock::now();
    std::atomic<bool> has_ended = false;
    std::exception_ptr error;
  };
  using CallRef = std::shared_ptr<Call>;

  // Runs the oldest calls, up to this one.
  void RunThrough(const CallRef& last);
  void Serve();

  // Held while a call runs.
  std::mutex running_;
  // Guards the members below.
  std::mutex mutex_;
  std::deque<CallRef> calls_;
  bool is_served_ = false;
  std::exception_ptr unclaimed_error_;
};

}  // namespace torch_tpu::distributed
