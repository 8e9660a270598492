#include "dispatch/autocast.h"

#include <ATen/autocast_mode.h>

#include "device/library.h"
#include "device/tensor.h"
#include "trace/call.h"

namespace torch_tpu::dispatch {
namespace {

enum class Rule : uint8_t { kLowPrecision, kFloat32, kFloat32Result, kWidest };

DType TargetOf(Rule rule, c10::ArrayRef<c10::IValue> arguments) {
  if (rule == Rule::kFloat32) return DType::Float;
  DType dtype = at::autocast::get_autocast_dtype(device::kTpu);
  if (rule == Rule::kLowPrecision) return dtype;
  for (const at::Tensor& tensor : trace::TensorsIn(arguments)) {
    dtype = at::autocast::prioritize(dtype, tensor, device::kTpu);
  }
  return dtype;
}

// One boxed kernel per rule, because PyTorch's typed ones take minutes to compile.
template <Rule kRule>
void Cast(const c10::OperatorHandle& op, trace::Stack* stack) {
  c10::impl::ExcludeDispatchKeyGuard once(c10::DispatchKey::AutocastPrivateUse1);
  trace::Stack arguments = torch::jit::pop(*stack, op.schema().arguments().size());
  if (kRule != Rule::kFloat32Result) {
    DType dtype = TargetOf(kRule, arguments);
    arguments = trace::MapTensors(arguments, [&](const at::Tensor& tensor) {
      return at::autocast::cached_cast(dtype, tensor, device::kTpu);
    });
  } else if (auto dtype = op.schema().argumentIndexWithName("dtype")) {
    bool is_eligible = at::autocast::is_eligible(arguments[0].toTensor(), device::kTpu);
    if (is_eligible && arguments[*dtype].isNone()) arguments[*dtype] = DType::Float;
  }
  std::ranges::move(arguments, std::back_inserter(*stack));
  op.callBoxed(stack);
}

template <Rule kRule>
void Add(torch::Library& aten, const std::string& op, const std::string& overload) {
  std::string name = overload.empty() ? op : op + "." + overload;
  aten.impl(name.c_str(), torch::CppFunction::makeFromBoxedFunction<Cast<kRule>>());
}

}  // namespace

void RegisterAutocast() {
  constexpr c10::DispatchKey kKey = c10::DispatchKey::AutocastPrivateUse1;
  auto& all = device::NewLibrary("_", kKey);
  all.fallback(torch::CppFunction::makeFallthrough());

  auto& aten = device::NewLibrary("aten", kKey);
#define LOW_PRECISION(op, ...) Add<Rule::kLowPrecision>(aten, #op, #__VA_ARGS__);
#define FLOAT32(op, ...) Add<Rule::kFloat32>(aten, #op, #__VA_ARGS__);
#define FLOAT32_RESULT(op, ...) Add<Rule::kFloat32Result>(aten, #op, #__VA_ARGS__);
#define WIDEST(op, ...) Add<Rule::kWidest>(aten, #op, #__VA_ARGS__);
  AT_FORALL_LOWER_PRECISION_FP(LOW_PRECISION)
  AT_FORALL_FP32(FLOAT32)
  AT_FORALL_FP32_SET_OPT_DTYPE(FLOAT32_RESULT)
  AT_FORALL_PROMOTE(WIDEST)
  for (const char* layer : {"lstm", "gru", "rnn_tanh", "rnn_relu"}) {
    for (const char* form : {"input", "data"}) Add<Rule::kLowPrecision>(aten, layer, form);
  }
  FLOAT32(norm, Scalar)
  FLOAT32(norm, ScalarOpt_dim)
  // CUDA refuses this one, which is safe enough in float32.
  FLOAT32(binary_cross_entropy)
}

}  // namespace torch_tpu::dispatch
