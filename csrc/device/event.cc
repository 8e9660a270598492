#include "device/event.h"

namespace torch_tpu::device {

Event::Event(c10::DeviceIndex device, bool is_timed) : device_(device) {
  DeviceState::Access state = DeviceState::Lock(device);
  // Ops that were fused across the event could not be told apart in time.
  if (is_timed) {
    state->recorder().Report(tape::CutReason::kTimedEvent);
    timer_ = state->executor().StartTimer();
  }
  mark_ = state->recorder().NewMark();
}

bool Event::Query() const {
  DeviceState::Access state = DeviceState::Lock(device_);
  return state->Query(state->recorder().WorkBefore(*mark_, tape::CutReason::kQuery));
}

void Event::Synchronize() const {
  Span span("tpu::synchronize", [] { return Note{"the host waits for an event"}; });
  DeviceState::Access state = DeviceState::Lock(device_);
  state->Synchronize(state->recorder().WorkBefore(*mark_, tape::CutReason::kEvent));
}

double Event::MillisecondsUntil(const Event& end) const {
  TORCH_CHECK_VALUE(timer_ && end.timer_, "both events must be created with enable_timing=True");
  Synchronize();
  end.Synchronize();
  return 1000 * Seconds(end.timer_->time - timer_->time);
}

}  // namespace torch_tpu::device
