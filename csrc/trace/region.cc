#include "trace/region.h"

#include <c10/util/StringUtil.h>

#include "device/tensor.h"

namespace torch_tpu::trace {

using hlo::Value;
using hlo::Values;

Trace& CurrentTrace() {
  TORCH_CHECK(Trace::Current(), "control flow needs a function that is being captured");
  return *Trace::Current();
}

Values ReadAll(const TensorList& tensors) {
  Values values;
  for (const at::Tensor& tensor : tensors) {
    TORCH_CHECK(tensor.defined() && device::IsTpu(tensor),
                "every result must be a tensor on the device");
    values.push_back(CurrentTrace().Read(tensor));
  }
  return values;
}

TensorList Placeholders(const Values& values) {
  TensorList tensors;
  for (const Value& value : values) {
    tensors.push_back(
        CurrentTrace().NewPlaceholder({value, device::ContiguousStrides(value.shape())}));
  }
  return tensors;
}

void WithoutChecks(const std::function<void()>& function) {
  lower::Context& context = CurrentTrace().context();
  size_t outer = context.checks.size();
  function();
  context.checks.resize(outer);
  context.verdicts.resize(outer);
}

Values RegionChecks::Run(const TensorFunction& function, const Values& arguments, Value all_hold) {
  lower::Context& context = CurrentTrace().context();
  size_t outer = context.checks.size();
  Values results = ReadAll(function(Placeholders(arguments)));
  for (; context.checks.size() > outer; context.checks.pop_back(), context.verdicts.pop_back()) {
    const hlo::Check& check = context.checks.back();
    all_hold = all_hold & hlo::HasPassed(context.verdicts.back());
    ops_.insert(check.message.substr(0, check.message.find(':')));
  }
  results.push_back(all_hold);
  return results;
}

TensorList RegionChecks::Finish(Values results, const std::string& op_name) const {
  CurrentTrace().context().op_name = op_name;
  if (!ops_.empty())
    lower::CheckAll(results.back(), "a bad index or value reached " + c10::Join(" or ", ops_));
  results.pop_back();
  return Placeholders(results);
}

}  // namespace torch_tpu::trace
