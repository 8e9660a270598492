#include "distributed/backlog.h"

#include "base/interpreter.h"

namespace torch_tpu::distributed {

Backlog::Unfinished& Backlog::OwnCalls() {
  // Never destroyed: freeing a tensor at a thread's end could need the GIL.
  thread_local auto& calls = *new Unfinished;
  std::erase_if(calls, [](const auto& entry) { return entry.second->is_delivered.load(); });
  return calls;
}

Completion Backlog::Add(std::function<void()> run, Staging staging) {
  auto work = std::make_shared<char>();
  auto call = std::make_shared<Call>(std::move(run), std::move(staging), work);
  // A loop that drops its works must not pile up their copies.
  for (const auto& [backlog, earlier] : Unfinished(OwnCalls())) {
    if (earlier->work.expired() && earlier->has_ended) backlog->Finish(earlier);
  }
  OwnCalls().emplace_back(shared_from_this(), call);

  std::scoped_lock lock(mutex_);
  calls_.push_back(call);
  if (!std::exchange(is_served_, true)) std::thread(&Backlog::Serve, shared_from_this()).detach();
  return {[call] { return call->has_ended.load(); },
          [call, work, self = shared_from_this()] {
            self->Finish(call);
            if (call->error) std::rethrow_exception(call->error);
            return kAnyRank;
          }};
}

void Backlog::Finish(const CallRef& call) {
  RunThrough(call);
  if (call->is_delivered.exchange(true)) return;
  Staging staging = std::move(call->staging);
  if (call->error) std::rethrow_exception(call->error);
  staging.Deliver();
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
      call->has_ended = true;
    }
  });
}

Backlog::CallRef Backlog::Latest() {
  std::scoped_lock lock(mutex_);
  return calls_.empty() ? nullptr : calls_.back();
}

void Backlog::Drain() {
  if (CallRef last = Latest()) RunThrough(last);
  for (const auto& [backlog, call] : Unfinished(OwnCalls())) {
    if (backlog.get() == this && call->work.expired()) Finish(call);
  }
}

void Backlog::FinishCallsOfThisThread() {
  for (const auto& [backlog, call] : Unfinished(OwnCalls())) backlog->Finish(call);
}

// Most callers, such as DDP, wait at once. A short pause lets them spare the change of threads.
void Backlog::Serve() {
  for (;;) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
    std::unique_lock lock(mutex_);
    is_served_ = !calls_.empty();
    if (!is_served_) return;
    CallRef last = calls_.back();
    lock.unlock();
    RunThrough(last);
  }
}

}  // namespace torch_tpu::distributed
