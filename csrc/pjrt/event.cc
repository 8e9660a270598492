#include "pjrt/event.h"

#include <c10/util/Exception.h>

#include <algorithm>
#include <atomic>
#include <thread>

namespace torch_tpu::pjrt {
namespace {

struct Subscription {
  std::shared_ptr<const Owned<PJRT_Event>> event;
  std::function<void()> callback;
};

void Notify(PJRT_Error* error, void* argument) {
  std::unique_ptr<Subscription> subscription(static_cast<Subscription*>(argument));
  subscription->event->plugin().Discard(error);
  subscription->callback();
}

void Subscribe(const std::shared_ptr<const Owned<PJRT_Event>>& event,
               std::function<void()> callback) {
  auto subscription = std::make_unique<Subscription>(event, std::move(callback));
  PJRT_CALL(event->plugin(), Event_OnReady, .event = event->get(), .callback = Notify,
            .user_arg = subscription.get());
  std::ignore = subscription.release();  // Notify now owns it.
}

}  // namespace

void Event::Add(Plugin plugin, PJRT_Event* event) {
  parts_.push_back(std::make_shared<Owned<PJRT_Event>>(plugin, event));
}

void Event::Add(const Event& other) { parts_.append(other.parts_); }

void Event::FinishWith(std::function<void()> finish) {
  finish_ = std::make_shared<Finish>(std::move(finish));
}

bool Event::IsReady() const {
  return std::ranges::all_of(parts_, [](const auto& part) {
    return PJRT_CALL(part->plugin(), Event_IsReady, .event = part->get()).is_ready;
  });
}

bool Event::IsReadyBy(Clock::time_point deadline) const {
  // Poll first, because sleeping and waking take longer than a small program or transfer does.
  constexpr std::chrono::microseconds kPolling(50);
  for (auto until = Clock::now() + kPolling; Clock::now() < until; std::this_thread::yield()) {
    if (IsReady()) return true;
  }
  auto ready = std::make_shared<std::promise<void>>();
  std::future<void> future = ready->get_future();
  OnReady([ready] { ready->set_value(); });
  return WaitUntil(future, deadline);
}

void Event::Await() const {
  try {
    IsReadyBy(Clock::time_point::max());
  } catch (const c10::Error&) {  // NOLINT(bugprone-empty-catch): the work may still be going on.
  }
  AwaitToTheEnd();
}

void Event::AwaitToTheEnd() const {
  // The other chips may still be using the host's memory when one has failed.
  std::exception_ptr error;
  for (const auto& part : parts_) {
    try {
      PJRT_CALL(part->plugin(), Event_Await, .event = part->get());
    } catch (const c10::Error&) {
      if (!error) error = std::current_exception();
    }
  }
  if (error) std::rethrow_exception(error);
  if (finish_) std::call_once(finish_->once, finish_->run);
}

void Event::OnReady(std::function<void()> callback) const {
  if (parts_.empty()) return callback();
  if (parts_.size() == 1) return Subscribe(parts_[0], std::move(callback));
  struct Countdown {
    std::atomic<size_t> left;
    std::function<void()> callback;
  };
  auto countdown = std::make_shared<Countdown>(parts_.size(), std::move(callback));
  for (const auto& part : parts_) {
    Subscribe(part, [countdown] {
      if (--countdown->left == 0) countdown->callback();
    });
  }
}

bool Event::IsKnownReady() const {
  try {
    return IsReady();
  } catch (const c10::Error&) {
    return false;
  }
}

std::exception_ptr Event::AwaitOutcome() const {
  try {
    Await();
    return nullptr;
  } catch (const c10::Error&) {
    return std::current_exception();
  }
}

bool Event::TryOnReady(std::function<void()> callback) const {
  try {
    OnReady(std::move(callback));
    return true;
  } catch (const c10::Error&) {
    return false;
  }
}

}  // namespace torch_tpu::pjrt
