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

HostValueRef HostChecks::ValueOf(const KernelRef& kernel, size_t result,
                                 std::span<const HostValueRef> operands) {
  HostValueRef value = HostValue::OfResult(kernel, result, operands);
  if (!value || Product(kernel->results[result].type->shape) != 1) return value;
  // Each layer of a cache may count its tokens for itself. Only the first layer's check computes
  // its count, so the others have to share that value, or else their histories would grow too long.
  std::weak_ptr<HostValue>& known = numbers_[value->id()];
  if (HostValueRef equal = known.lock()) return equal;
  known = value;
  return value;
}

}  // namespace torch_tpu::tape
