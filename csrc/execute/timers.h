#pragma once

#include <deque>
#include <memory>

#include "base/interpreter.h"
#include "tape/ticket.h"

namespace torch_tpu::execute {

// The time of a timed event. It is final once all work up to `ticket` has finished.
struct Timer {
  tape::Ticket ticket;
  Clock::time_point time;
};

// Moves each timer forward to the end of the work that was submitted before it.
class Timers {
 public:
  std::shared_ptr<const Timer> Start() {
    while (!running_.empty() && running_.front().expired()) running_.pop_front();
    auto timer = std::make_shared<Timer>(tape::latest_ticket, Clock::now());
    running_.push_back(timer);
    return timer;
  }

  void NoteEnd(tape::Ticket ticket, Clock::time_point end) {
    for (auto weak = running_.rbegin(); weak != running_.rend(); ++weak) {
      std::shared_ptr<Timer> timer = weak->lock();
      if (timer && timer->ticket < ticket) return;
      if (timer) timer->time = std::max(timer->time, end);
    }
  }

  bool IsEmpty() const { return running_.empty(); }
  // Call it when no work is left, so that every time is final.
  void Forget() { running_.clear(); }

 private:
  // In the order of their tickets.
  std::deque<std::weak_ptr<Timer>> running_;
};

}  // namespace torch_tpu::execute
