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
  // Returns the value of one of the kernel's results, or null if the host cannot know it.
  HostValueRef ValueOf(const KernelRef& kernel, size_t result,
                       std::span<const HostValueRef> operands);

 private:
  // The verdicts that have passed lately, by their ids.
  Lru<bool> passed_{256};
  // The latest values of single numbers, by their ids.
  Lru<std::weak_ptr<HostValue>> numbers_{256};
};

}  // namespace torch_tpu::tape
