#pragma once

#include "device/state.h"

namespace torch_tpu::device {

// What stands behind a torch.Event: a position in a device's work. Recording one waits for nothing,
// and cuts the tape only if the event is timed.
class Event {
 public:
  Event(c10::DeviceIndex device, bool is_timed);

  bool Query() const;
  void Synchronize() const;
  // Both events must be timed. The call waits for both.
  double MillisecondsUntil(const Event& end) const;

 private:
  c10::DeviceIndex device_;
  std::shared_ptr<const tape::Mark> mark_;
  std::shared_ptr<const execute::Timer> timer_;
};

}  // namespace torch_tpu::device
