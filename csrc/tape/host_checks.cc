#include "tape/host_checks.h"

namespace torch_tpu::tape {

bool HostChecks::Make(const KernelRef& kernel, std::span<const HostValueRef> operands) {
  if (kernel->derivations.empty()) return !kernel->checks.empty();
  bool is_any_left = false;
  for (size_t i = 0; i < kernel->checks.size(); ++i) {
    HostValueRef verdict = HostValue::OfResult(kernel, kernel->results.size() + i, operands);
    is_any_left |= !verdict;
    if (!verdict || passed_.Find(verdict->id())) continue;
    const hlo::IntArray& pair = verdict->Get();
    if (!pair[0]) kernel->checks[i].Throw(pair[1]);
    passed_[verdict->id()] = true;
  }
  return is_any_left;
}

}  // namespace torch_tpu::tape
