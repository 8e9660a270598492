#pragma once

#include <c10/util/ScopeExit.h>

#include <mutex>

#include "base/interpreter.h"

namespace torch_tpu {

// The lock of one device. Its holder never compiles and never waits: it calls `Released` for that.
class DeviceMutex {
 public:
  // A thread lets go of the GIL while it is blocked here, because the holder may need the GIL.
  void lock() {
    if (!mutex_.try_lock()) interpreter().without_gil([&] { mutex_.lock(); });
  }
  void unlock() { mutex_.unlock(); }

  // Runs `wait` with neither this lock nor the GIL. Other threads may change anything meanwhile.
  void Released(c10::function_ref<void()> wait) {
    ++waiting_;
    unlock();
    auto lock_again = c10::make_scope_exit([&] {
      lock();
      --waiting_;
    });
    interpreter().without_gil(wait);
  }

  // Takes the lock for good. Returns false if a thread holds it, or is within `Released`.
  bool Close() { return mutex_.try_lock() && waiting_ == 0; }

 private:
  std::mutex mutex_;
  int waiting_ = 0;
};

}  // namespace torch_tpu
