#include "pjrt/event.h"

#include <c10/util/Exception.h>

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

}  // namespace

bool Event::IsReady() const {
  return PJRT_CALL(event_->plugin(), Event_IsReady, .event = event_->get()).is_ready;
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
  PJRT_CALL(event_->plugin(), Event_Await, .event = event_->get());
}

void Event::OnReady(std::function<void()> callback) const {
  auto subscription = std::make_unique<Subscription>(event_, std::move(callback));
  PJRT_CALL(event_->plugin(), Event_OnReady, .event = event_->get(), .callback = Notify,
            .user_arg = subscription.get());
  std::ignore = subscription.release();  // Notify now owns it.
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
