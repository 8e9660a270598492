#include "execute/timeline.h"

namespace torch_tpu::execute {
namespace {

constexpr std::chrono::seconds kWindow(1);
// Executions that end within this time of each other are kept as one stretch.
constexpr std::chrono::milliseconds kResolution(10);

struct Listener {
  std::mutex mutex;
  std::function<void(const Interval&)> listen;
};

Listener& listener() {
  static auto& instance = *new Listener;
  return instance;
}

}  // namespace

int64_t Timeline::Begin() {
  std::scoped_lock lock(mutex_);
  launches_.push_back(Clock::now());
  return ended_ + std::ssize(launches_) - 1;
}

void Timeline::End(uint64_t label) {
  std::scoped_lock lock(mutex_, listener().mutex);
  Interval interval{device_, BusySince(), Clock::now(), label};
  launches_.pop_front();
  free_since_ = interval.end;
  latest_ends_[ended_++ % latest_ends_.size()] = interval.end;

  if (stretches_.empty() || interval.end - stretches_.back().end > kResolution) {
    stretches_.push_back({interval.end, {}});
  }
  stretches_.back().busy += interval.end - interval.begin;
  while (interval.end - stretches_.front().end > kWindow) stretches_.pop_front();
  if (listener().listen) listener().listen(interval);
}

Clock::time_point Timeline::EndOf(int64_t serial) {
  std::scoped_lock lock(mutex_);
  return serial < ended_ ? latest_ends_[serial % latest_ends_.size()] : Clock::now();
}

double Timeline::Utilization() {
  std::scoped_lock lock(mutex_);
  Clock::time_point now = Clock::now();
  Clock::duration busy = launches_.empty() ? Clock::duration() : now - BusySince();
  for (const auto& [end, length] : stretches_)
    busy += std::clamp(end - (now - kWindow), {}, length);
  return std::min(Seconds(busy) / Seconds(kWindow), 1.0);
}

void ListenToExecutions(std::function<void(const Interval&)> listen) {
  std::scoped_lock lock(listener().mutex);
  listener().listen = std::move(listen);
}

uint64_t& ExecutionLabel() {
  thread_local uint64_t label = 0;
  return label;
}

}  // namespace torch_tpu::execute
