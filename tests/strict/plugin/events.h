#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <memory>
#include <thread>
#include <utility>
#include <vector>

#include "rules.h"

// All work happens late, on a thread for each device. Callbacks run on another thread.
namespace strict {

class Worker {
 public:
  // A null device gives the worker that runs the callbacks.
  static Worker& Of(const PJRT_Device* device) {
    static std::mutex mutex;
    static auto& workers = *new std::map<const PJRT_Device*, Worker>;
    std::scoped_lock lock(mutex);
    return workers[device];
  }

  Worker() {
    std::thread([this] { Serve(); }).detach();
  }

  void Add(std::function<void()> job) {
    std::scoped_lock lock(mutex_);
    jobs_.push_back(std::move(job));
    changed_.notify_one();
  }

 private:
  [[noreturn]] void Serve() {
    for (;;) {
      std::unique_lock lock(mutex_);
      changed_.wait(lock, [&] { return !jobs_.empty(); });
      std::function<void()> job = std::move(jobs_.front());
      jobs_.pop_front();
      lock.unlock();
      job();
    }
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::function<void()>> jobs_;
};

class Outcome {
 public:
  void Set(std::optional<Failure> failure) {
    std::scoped_lock lock(mutex_);
    failure_ = std::move(failure);
    is_ready_ = true;
    changed_.notify_all();
    for (auto& callback : std::exchange(callbacks_, {}))
      Worker::Of(nullptr).Add(std::move(callback));
  }

  bool IsReady() const { return is_ready_; }

  void Await() {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return IsReady(); });
    if (failure_) throw Failure(*failure_);
  }

  void OnReady(std::function<void()> callback) {
    std::scoped_lock lock(mutex_);
    if (is_ready_) return Worker::Of(nullptr).Add(std::move(callback));
    callbacks_.push_back(std::move(callback));
  }

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  std::atomic<bool> is_ready_ = false;
  std::optional<Failure> failure_;
  std::vector<std::function<void()>> callbacks_;
};
using OutcomeRef = std::shared_ptr<Outcome>;

inline std::optional<Failure> FailureOf(const std::function<void()>& work) {
  try {
    work();
  } catch (const Failure& failure) {
    return failure;
  }
  return std::nullopt;
}

// A test ends a long pause by shortening it.
inline void Pause(const std::atomic<int64_t>& microseconds) {
  auto start = std::chrono::steady_clock::now();
  while (std::chrono::steady_clock::now() - start < std::chrono::microseconds(microseconds))
    std::this_thread::sleep_for(std::chrono::microseconds(100));
}

// The work starts once all of the devices have reached it, and it holds up all of them.
inline OutcomeRef Later(const std::vector<PJRT_Device*>& devices, std::function<void()> work) {
  struct Job {
    std::function<void()> work;
    std::atomic<size_t> absent;
  };
  auto job = std::make_shared<Job>(std::move(work), devices.size());
  auto outcome = std::make_shared<Outcome>();
  // All devices must get their jobs in one order, or two devices could wait for each other.
  static std::mutex mutex;
  std::scoped_lock lock(mutex);
  for (const PJRT_Device* device : devices) {
    Worker::Of(device).Add([job, outcome] {
      Pause(numbers.delay_microseconds);
      if (--job->absent > 0) {
        FailureOf([&] { outcome->Await(); });
        return;
      }
      // The work is destroyed first, so its buffers are free before its event is ready.
      std::optional<Failure> failure = FailureOf(std::exchange(job->work, nullptr));
      outcome->Set(failure);
    });
  }
  return outcome;
}

struct Event {
  OutcomeRef outcome;
  std::atomic<int> callbacks = 0;
  std::atomic<bool> was_polled = false;
  Counted<&Numbers::live_events> counted;
};

inline PJRT_Event* NewEvent(OutcomeRef outcome) {
  return reinterpret_cast<PJRT_Event*>(new Event{std::move(outcome)});
}

inline Event& EventOf(PJRT_Event* event) {
  Require(event, "an event is null");
  return *reinterpret_cast<Event*>(event);
}

inline thread_local bool is_in_callback = false;

inline void IsReady(PJRT_Event_IsReady_Args& args) {
  // How often an event is polled is up to chance, so only the first poll can fail.
  if (!EventOf(args.event).was_polled.exchange(true)) MaybeFail("Event_IsReady");
  args.is_ready = EventOf(args.event).outcome->IsReady();
}

inline void Await(PJRT_Event_Await_Args& args) { EventOf(args.event).outcome->Await(); }

inline void OnReady(PJRT_Event_OnReady_Args& args) {
  Event& event = EventOf(args.event);
  ++event.callbacks;
  event.outcome->OnReady([&event, outcome = event.outcome, args] {
    std::optional<Failure> failure = FailureOf([&] { outcome->Await(); });
    --event.callbacks;
    is_in_callback = true;
    args.callback(failure ? NewError(*failure) : nullptr, args.user_arg);
  });
}

inline void DestroyEvent(PJRT_Event_Destroy_Args& args) {
  if (!args.event) return;
  Require(EventOf(args.event).callbacks == 0, "an event is destroyed before its callback has run");
  delete &EventOf(args.event);
}

}  // namespace strict
