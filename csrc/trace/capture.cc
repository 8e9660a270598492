#include "trace/capture.h"

#include <c10/util/StringUtil.h>

#include "device/runtime.h"
#include "device/tensor.h"
#include "lower/draw.h"
#include "trace/region.h"

namespace torch_tpu::trace {
namespace {

using hlo::Value;
using hlo::Values;

Value AsCondition(const TensorList& tensors) {
  return hlo::Reshape(hlo::Convert(ReadAll(tensors).at(0), DType::Bool), {});
}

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
  Values start = ReadAll(initial);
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

  Values results = ReadAll(function(placeholders));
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
