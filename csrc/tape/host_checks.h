#pragma once

#include "base/lru.h"
#include "tape/host_value.h"
#include "tape/kernel.h"

namespace torch_tpu::tape {

// Makes the checks whose verdicts depend only on integers that the host knows, such as token ids.
class HostChecks {
 public:
  // Throws if a check fails. Returns whether any are left for the device to make.
  bool Make(const KernelRef& kernel, std::span<const HostValueRef> operands);

 private:
  // The verdicts that have passed lately, by their ids.
  Lru<bool> passed_{256};
};

}  // namespace torch_tpu::tape
