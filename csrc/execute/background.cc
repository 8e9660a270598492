#include "execute/background.h"

#include <thread>
#include <utility>

namespace torch_tpu::execute {

void Background::Wake() {
  if (!is_started_) std::thread([this] { Serve(); }).detach();
  is_started_ = true;
  Ring();
}

void Background::NoteProgress() {
  if (has_work_) Ring();
}

void Background::process(const c10::Warning& warning) {
  std::scoped_lock lock(bell_mutex_);
  warnings_.push_back(warning);
}

void Background::RepeatWarnings() {
  if (!is_started_) return;
  std::unique_lock lock(bell_mutex_);
  std::vector<c10::Warning> warnings = std::exchange(warnings_, {});
  lock.unlock();
  for (const c10::Warning& warning : warnings) c10::warn(warning);
}

void Background::Serve() {
  c10::WarningUtils::WarningHandlerGuard keep_warnings(this);
  for (;; Sleep()) {
    std::scoped_lock lock(device_mutex_);
    // Set first, so that work which ends during `advance_` rings the bell.
    has_work_ = true;
    try {
      has_work_ = !is_stopped_ && advance_();
    } catch (const std::exception&) {
      // The next caller that waits for the work meets the same error, and can raise it.
      has_work_ = false;
    }
  }
}

void Background::Ring() {
  std::scoped_lock lock(bell_mutex_);
  has_rung_ = true;
  bell_.notify_one();
}

void Background::Sleep() {
  // A plugin may refuse a callback, and so unfinished work is also polled.
  constexpr std::chrono::milliseconds kBetweenPolls(50);
  std::unique_lock lock(bell_mutex_);
  if (has_work_) {
    bell_.wait_for(lock, kBetweenPolls, [&] { return has_rung_; });
  } else {
    bell_.wait(lock, [&] { return has_rung_; });
  }
  has_rung_ = false;
}

}  // namespace torch_tpu::execute
