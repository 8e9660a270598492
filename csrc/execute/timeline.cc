#include "execute/timeline.h"

#include <array>
#include <deque>
#include <mutex>

#include "base/settings.h"

namespace torch_tpu::graph {
namespace {

constexpr std::chrono::seconds kWindow(1);
// Executions that end within this of each other are kept as one.
constexpr std::chrono::milliseconds kResolution(10);

struct Timeline {
  struct Stretch {
    Clock::time_point end;
    Clock::duration busy;
  };

  std::deque<Stretch> stretches;
  Clock::time_point free_since;
  // The launches of the executions that have yet to end.
  std::deque<Clock::time_point> launches;

  Clock::time_point BusySince() const { return std::max(launches.front(), free_since); }
};

struct State {
  std::mutex mutex;
  std::array<Timeline, kMaxDevices> timelines;
  std::function<void(const Execution&)> listen;
};

State& state() {
  static auto& instance = *new State;
  return instance;
}

void EndExecution(int device, uint64_t label) {
  std::scoped_lock lock(state().mutex);
  Timeline& timeline = state().timelines.at(device);
  Execution execution{device, timeline.BusySince(), Clock::now(), label};
  timeline.launches.pop_front();
  timeline.free_since = execution.end;

  auto& stretches = timeline.stretches;
  if (stretches.empty() || execution.end - stretches.back().end > kResolution)
    stretches.push_back({execution.end, {}});
  stretches.back().busy += execution.end - execution.begin;
  while (execution.end - stretches.front().end > kWindow) stretches.pop_front();
  if (state().listen) state().listen(execution);
}

}  // namespace

std::function<void()> BeginExecution(int device) {
  std::scoped_lock lock(state().mutex);
  state().timelines.at(device).launches.push_back(Clock::now());
  return [device, label = ExecutionLabel()] { EndExecution(device, label); };
}

double Utilization(int device) {
  std::scoped_lock lock(state().mutex);
  const Timeline& timeline = state().timelines.at(device);
  Clock::time_point now = Clock::now();
  Clock::duration busy = timeline.launches.empty() ? Clock::duration() : now - timeline.BusySince();
  for (const auto& [end, length] : timeline.stretches)
    busy += std::clamp(end - (now - kWindow), {}, length);
  return std::min(Seconds(busy) / Seconds(kWindow), 1.0);
}

void ListenToExecutions(std::function<void(const Execution&)> listen) {
  std::scoped_lock lock(state().mutex);
  state().listen = std::move(listen);
}

uint64_t& ExecutionLabel() {
  thread_local uint64_t label = 0;
  return label;
}

}  // namespace torch_tpu::graph
