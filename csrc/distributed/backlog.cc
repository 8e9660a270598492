#include "distributed/backlog.h"

#include <set>
#include <thread>

namespace torch_tpu::distributed {
namespace {

// The backlogs that have a thread.
struct Served {
  std::mutex mutex;
  std::set<std::shared_ptr<Backlog>> backlogs;
};

Served& served() {
  static auto& instance = *new Served;
  return instance;
}

}  // namespace

Completion Backlog::Add(std::function<void()> run) {
  auto call = std::make_shared<Call>(std::move(run));
  std::scoped_lock lock(mutex_, served().mutex);
  calls_.push_back(call);
  if (!std::exchange(is_served_, true)) {
    served().backlogs.insert(shared_from_this());
    std::thread(&Backlog::Serve, shared_from_this()).detach();
  }
  return {[call] { return call->has_ended.load(); },
          [call, self = shared_from_this()] {
            self->RunThrough(call);
            if (call->error) std::rethrow_exception(call->error);
            return kAnyRank;
          }};
}

void Backlog::RunThrough(const CallRef& last) {
  if (last->has_ended) return;
  interpreter().without_gil([&] {
    std::scoped_lock running(running_);
    while (!last->has_ended) {
      std::unique_lock lock(mutex_);
      CallRef call = calls_.front();
      lock.unlock();
      try {
        at::ThreadLocalStateGuard as_at_the_call(call->state);
        std::exchange(call->run, nullptr)();
      } catch (...) {
        call->error = std::current_exception();
      }
      lock.lock();
      calls_.pop_front();
      // The two lambdas of a completion hold the call, unless its work has been dropped.
      if (call->error && call.use_count() <= 2) unclaimed_error_ = call->error;
      call->has_ended = true;
    }
  });
}

void Backlog::Drain() {
  std::unique_lock lock(mutex_);
  if (!calls_.empty()) {
    CallRef last = calls_.back();
    lock.unlock();
    RunThrough(last);
    lock.lock();
  }
  if (unclaimed_error_) std::rethrow_exception(std::exchange(unclaimed_error_, nullptr));
}

void Backlog::RunCallsOfThisThread() {
  std::unique_lock lock(served().mutex);
  std::set<std::shared_ptr<Backlog>> backlogs = served().backlogs;
  lock.unlock();
  for (const std::shared_ptr<Backlog>& backlog : backlogs) {
    CallRef last;
    {
      std::scoped_lock own(backlog->mutex_);
      for (const CallRef& call : backlog->calls_) {
        if (call->thread == std::this_thread::get_id()) last = call;
      }
    }
    if (last) backlog->RunThrough(last);
  }
}

void Backlog::Serve() {
  constexpr std::chrono::milliseconds kPatience(10);
  for (;;) {
    std::this_thread::sleep_for(kPatience);
    CallRef overdue;
    {
      std::scoped_lock lock(mutex_, served().mutex);
      is_served_ = !calls_.empty();
      if (!is_served_) {
        served().backlogs.erase(shared_from_this());
        return;
      }
      for (const CallRef& call : calls_) {
        if (Clock::now() - call->added_at >= kPatience) overdue = call;
      }
    }
    if (overdue) RunThrough(overdue);
  }
}

}  // namespace torch_tpu::distributed
