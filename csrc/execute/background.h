#pragma once

#include <c10/util/Exception.h>

#include <atomic>
#include <condition_variable>
#include <functional>

#include "base/device_mutex.h"

namespace torch_tpu::execute {

// A thread that moves on the work that callers have left behind, such as a program that is held
// until the device is free. Without it, the device would idle until the script's next call. It
// starts when it is first needed, and most launches never involve it.
class Background final : private c10::WarningHandler {
 public:
  // `advance` runs with the device's lock held, and returns whether any work is left for it.
  Background(DeviceMutex& device_mutex, std::function<bool()> advance)
      : device_mutex_(device_mutex), advance_(std::move(advance)) {}

  // `Wake` and `Stop` need the device's lock.
  void Wake();
  void Stop() { is_stopped_ = true; }

  // The plugin's callbacks call this when an execution or a transfer has ended.
  void NoteProgress();

  // Python hears only of the warnings of its own threads. So the background thread keeps its
  // warnings, and this method issues them on the calling thread.
  void RepeatWarnings();

 private:
  void process(const c10::Warning& warning) override;
  [[noreturn]] void Serve();
  void Ring();
  void Sleep();

  DeviceMutex& device_mutex_;
  std::function<bool()> advance_;
  bool is_started_ = false;
  bool is_stopped_ = false;
  std::atomic<bool> has_work_ = false;

  // Guards the members below it.
  std::mutex bell_mutex_;
  std::condition_variable bell_;
  bool has_rung_ = false;
  std::vector<c10::Warning> warnings_;
};

}  // namespace torch_tpu::execute
