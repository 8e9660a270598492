#pragma once

#include <ATen/ThreadLocalState.h>

#include <deque>
#include <mutex>
#include <thread>

#include "distributed/staging.h"

namespace torch_tpu::distributed {

// The asynchronous calls of a group whose transport blocks. They run in their order, on a thread of
// the backlog's own, or on a thread that waits for one before that thread has got to it.
class Backlog : public std::enable_shared_from_this<Backlog> {
 public:
  Completion Add(std::function<void()> run, Staging staging);
  // Runs all calls so far. It delivers the results of those that nobody can wait for any more.
  void Drain();
  // Finishes the calls that this thread has made in any group, as a wait for each would.
  static void FinishCallsOfThisThread();

 private:
  struct Call {
    std::function<void()> run;
    Staging staging;
    // Expires when the call's work is dropped.
    std::weak_ptr<const void> work;
    at::ThreadLocalState state;
    std::atomic<bool> has_ended = false;
    std::atomic<bool> is_delivered = false;
    std::exception_ptr error;
  };
  using CallRef = std::shared_ptr<Call>;
  using Unfinished = std::vector<std::pair<std::shared_ptr<Backlog>, CallRef>>;

  // The calling thread's calls whose results have yet to be delivered, oldest first.
  static Unfinished& OwnCalls();
  void Finish(const CallRef& call);
  // Runs the oldest calls, up to this one.
  void RunThrough(const CallRef& last);
  CallRef Latest();
  void Serve();

  // Held while a call runs.
  std::mutex running_;
  // Guards the members below.
  std::mutex mutex_;
  std::deque<CallRef> calls_;
  bool is_served_ = false;
};

}  // namespace torch_tpu::distributed
