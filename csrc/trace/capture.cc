#include "trace/capture.h"

#include <c10/util/StringUtil.h>

#include <set>

#include "device/runtime.h"
#include "device/tensor.h"
#include "lower/draw.h"
#include "trace/trace.h"

namespace torch_tpu::trace {
namespace {

using hlo::Value;
using hlo::Values;

Trace& CurrentTrace() {
  TORCH_CHECK(Trace::Current(), "control flow needs a function that is being captured");
  return *Trace::Current();
}

Values Read(const TensorList& tensors) {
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

Value AsCondition(const TensorList& tensors) {
  return hlo::Reshape(hlo::Convert(Read(tensors).at(0), DType::Bool), {});
}

// A region can return only what is declared, so all of its checks become one more result.
class RegionChecks {
 public:
  Values Run(const TensorFunction& function, const Values& arguments, Value all_hold) {
    lower::Context& context = CurrentTrace().context();
    size_t outer = context.checks.size();
    Values results = Read(function(Placeholders(arguments)));
    for (; context.checks.size() > outer; context.checks.pop_back(), context.verdicts.pop_back()) {
      const hlo::Check& check = context.checks.back();
      all_hold = all_hold & hlo::HasPassed(context.verdicts.back());
      ops_.insert(check.message.substr(0, check.message.find(':')));
    }
    results.push_back(all_hold);
    return results;
  }

  TensorList Finish(Values results, const std::string& op_name) const {
    CurrentTrace().context().op_name = op_name;
    if (!ops_.empty())
      lower::CheckAll(results.back(), "a bad index or value reached " + c10::Join(" or ", ops_));
    results.pop_back();
    return Placeholders(results);
  }

 private:
  std::set<std::string> ops_;
};

Value True() { return hlo::Constant(true, DType::Bool); }

}  // namespace

TensorList Branch(const at::Tensor& condition, const TensorFunction& if_true,
                  const TensorFunction& if_false) {
  RegionChecks checks;
  Values results = hlo::If(
      AsCondition({condition}), [&] { return checks.Run(if_true, {}, True()); },
      [&] { return checks.Run(if_false, {}, True()); });
  return checks.Finish(results, "cond");
}

TensorList Loop(const TensorList& initial, const TensorFunction& condition,
                const TensorFunction& body) {
  // Testing at the end of each round lets the condition's checks join those of the body.
  TensorFunction round = [&](const TensorList& state) {
    TensorList next = body(state);
    next.push_back(Placeholders({AsCondition(condition(next))})[0]);
    return next;
  };
  Values start = Read(initial);
  start.insert(start.end(), {AsCondition(condition(initial)), True()});

  RegionChecks checks;
  size_t count = initial.size();
  Values results = lower::WhileDrawing(
      start, [&](const Values& state) { return state[count] & state[count + 1]; },
      [&](const Values& state) {
        return checks.Run(round, {state.begin(), state.end() - 2}, state.back());
      });
  results.erase(results.end() - 2);
  return checks.Finish(results, "while_loop");
}

std::string Export(const TensorFunction& function, const TensorList& examples,
                   const std::vector<std::string>& names) {
  TORCH_CHECK(!Trace::Current(), "cannot export while another function is being captured");
  Trace trace(device::CurrentDevice());
  lower::Context& context = trace.context();
  context.is_exporting = true;
  context.seed = context.counter = hlo::Constant(0, DType::UInt64);
  Values arguments;
  for (size_t i = 0; i < examples.size(); ++i) {
    Type type{examples[i].sizes().vec(), examples[i].scalar_type()};
    arguments.push_back(trace.function().AddParameter({.type = type, .name = names.at(i)}));
  }
  TensorList placeholders = Placeholders(arguments);
  auto version_of = [](const at::Tensor& placeholder) {
    const std::unique_ptr<Value>& contents = device::StateOf(placeholder).traced;
    return contents ? contents->id : -1;
  };
  std::vector<int> versions;
  std::ranges::transform(placeholders, std::back_inserter(versions), version_of);

  Values results = Read(function(placeholders));
  for (size_t i = 0; i < placeholders.size(); ++i) {
    if (version_of(placeholders[i]) == versions[i]) continue;
    trace.function().Alias(arguments[i], results.size());
    results.push_back(trace.Read(placeholders[i]));
  }
  TORCH_CHECK(context.draws == 0, "it draws random numbers, as dropout does before model.eval()");
  return "func.func @main" + trace.function().Finish(results).text +
         c10::Join("", context.libraries);
}

}  // namespace torch_tpu::trace
