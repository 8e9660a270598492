#pragma once

#include <condition_variable>
#include <mutex>

#include "base/interpreter.h"

namespace torch_tpu {

// Wakes the threads that wait for news. Read `rings` before looking for the news, so as to miss
// none.
class Bell {
 public:
  void Ring() {
    std::scoped_lock lock(mutex_);
    ++rings_;
    has_rung_.notify_all();
  }

  int64_t rings() const { return rings_; }

  // Returns once the bell has rung again, or after a moment. Ctrl-C ends the wait.
  void WaitAfter(int64_t rings) {
    std::unique_lock lock(mutex_);
    if (has_rung_.wait_for(lock, kBetweenInterruptChecks, [&] { return rings_ != rings; })) return;
    lock.unlock();
    interpreter().check_interrupt();
  }

 private:
  std::mutex mutex_;
  std::condition_variable has_rung_;
  std::atomic<int64_t> rings_ = 0;
};

}  // namespace torch_tpu
