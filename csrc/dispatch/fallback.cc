#include "dispatch/fallback.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/LegacyTypeDispatch.h>

#include <set>

#include "base/activity.h"
#include "base/metrics.h"
#include "base/settings.h"
#include "device/generator.h"
#include "device/library.h"
#include "device/runtime.h"
#include "device/tensor.h"
#include "dispatch/nested.h"
#include "dispatch/op_names.h"
#include "trace/call.h"
#include "trace/trace.h"

namespace torch_tpu::dispatch {
namespace {

// `tensors` are those among the arguments.
c10::Device DeviceOf(c10::ArrayRef<c10::IValue> arguments, at::TensorList tensors) {
  for (const at::Tensor& tensor : tensors) {
    if (device::IsTpu(tensor)) return tensor.device();
  }
  for (const c10::IValue& argument : arguments) {
    if (argument.isDevice() && argument.toDevice().has_index()) return argument.toDevice();
  }
  return {device::kTpu, device::CurrentDevice()};
}

// The CPU's generator is seeded from the device's, so that the device's seed governs these draws
// too.
at::Generator CpuGenerator(const c10::IValue& given, c10::Device device) {
  auto [seed, offset] = device::Reserve(given.toOptional<at::Generator>(), device.index(), 4);
  return at::detail::createCPUGenerator(Hash::Bucket()(Hash().Add(seed).Add(offset)));
}

trace::Stack OnCpu(const c10::FunctionSchema& schema, c10::ArrayRef<c10::IValue> arguments,
                   c10::Device device) {
  trace::Stack copies =
      trace::MapTensors(arguments, [](const at::Tensor& tensor) { return tensor.cpu(); });
  auto generator_type = c10::OptionalType::create(c10::GeneratorType::get());
  for (size_t i = 0; i < copies.size(); ++i) {
    if (copies[i].isDevice()) copies[i] = c10::Device(c10::kCPU);
    if (*schema.arguments()[i].type() == *generator_type)
      copies[i] = CpuGenerator(copies[i], device);
  }
  return copies;
}

void Report(const std::string& name, const std::string& reason) {
  TORCH_CHECK_NOT_IMPLEMENTED(
      settings().fallback != Fallback::kError, name,
      " would run on the CPU, which TORCH_TPU_FALLBACK=error forbids: ", reason);
  std::unique_lock lock(metrics().fallbacks_mutex);
  ++metrics().cpu_fallbacks[name];
  static auto& warned = *new std::set<std::string>;
  if (settings().fallback == Fallback::kAllow || !warned.insert(name).second) return;
  lock.unlock();
  TORCH_WARN("torch_tpu: ", name, " runs on the CPU, which is slow: ", reason,
             ". TORCH_TPU_FALLBACK=allow silences this, and TORCH_TPU_FALLBACK=error raises.");
}

void CopyBack(const c10::IValue& original, const c10::IValue& copy) {
  std::vector<at::Tensor> targets = trace::TensorsIn(original);
  std::vector<at::Tensor> sources = trace::TensorsIn(copy);
  for (size_t i = 0; i < targets.size(); ++i) {
    if (!device::IsTpu(targets[i])) continue;
    if (targets[i].layout() != c10::kStrided) {
      targets[i].resize_as_sparse_(sources[i].to(targets[i].device()));
    } else if (!targets[i].is_nested()) {
      device::ResizeOutput(targets[i], sources[i].sizes(), device::DenseStrides(sources[i]));
    }
    targets[i].copy_(sources[i]);
  }
}

// Returns the key under which the CPU would have its kernel, and a word for those tensors.
std::pair<c10::DispatchKey, const char*> CpuKeyFor(at::TensorList tensors) {
  for (const at::Tensor& tensor : tensors) {
    if (tensor.is_nested()) return {c10::DispatchKey::NestedTensorCPU, " with nested tensors"};
    if (tensor.is_quantized()) return {c10::DispatchKey::QuantizedCPU, " with quantized tensors"};
    if (tensor.is_sparse()) return {c10::DispatchKey::SparseCPU, " with sparse tensors"};
    if (tensor.layout() != c10::kStrided)
      return {c10::DispatchKey::SparseCsrCPU, " with compressed sparse tensors"};
  }
  return {c10::DispatchKey::CPU, ""};
}

class BorrowedKernel final : public c10::OperatorKernel {
 public:
  explicit BorrowedKernel(c10::DispatchKey owner) : owner_(owner) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet /*keys*/,
                  trace::Stack* stack) {
    op.callBoxedForDispatchKey(owner_, *stack);
  }

 private:
  c10::DispatchKey owner_;
};

void MissingOp(const c10::OperatorHandle& op, trace::Stack* stack) {
  RunOnCpu(op, *stack, "the tpu device has no lowering for it");
}

bool HasCompositeKernel(const c10::OperatorHandle& op) {
  using enum c10::DispatchKey;
  return op.hasKernelForDispatchKey(CompositeImplicitAutograd) ||
         op.hasKernelForDispatchKey(CompositeExplicitAutograd) ||
         op.hasKernelForDispatchKey(CompositeExplicitAutogradNonFunctional);
}

// A composite kernel comes before a fallback. If the CPU has its own kernel for a kind of tensor,
// the composite one suits only dense tensors, so the op has to be sent to the CPU by name.
void BypassDenseComposites(at::ArrayRef<c10::OperatorName> names, c10::DispatchKey ours,
                           c10::DispatchKey of_cpu) {
  torch::Library& aten = device::NewLibrary("aten", ours);
  for (const c10::OperatorName& name : names) {
    std::optional<c10::OperatorHandle> op = c10::Dispatcher::singleton().findSchema(name);
    if (op && name.getNamespace() == "aten" && op->hasKernelForDispatchKey(of_cpu) &&
        !op->hasKernelForDispatchKey(ours) && HasCompositeKernel(*op)) {
      aten.impl(c10::toString(name).c_str(),
                torch::CppFunction::makeFromBoxedFunction<MissingOp>());
    }
  }
}

}  // namespace

void RunOnCpu(const c10::OperatorHandle& op, trace::Stack& stack, const std::string& reason,
              const std::vector<size_t>& also_written) {
  const c10::FunctionSchema& schema = op.schema();
  TORCH_CHECK(!trace::Trace::Current(), "it needs ", schema.name(), ", and ", reason);
  std::vector<at::Tensor> originals =
      trace::TensorsIn(torch::jit::last(stack, schema.arguments().size()));
  auto [cpu_key, kind] = CpuKeyFor(originals);
  TORCH_CHECK_NOT_IMPLEMENTED(op.hasComputedKernelForDispatchKey(cpu_key), schema.name(), kind,
                              " has no kernel for the tpu device, nor for the CPU. "
                              "docs/custom-ops.md shows how to write one");
  for (const c10::Argument& result : schema.returns()) {
    TORCH_CHECK_NOT_IMPLEMENTED(!result.alias_info() || result.alias_info()->isWrite(),
                                schema.name(), " is a view that the tpu device does not support");
  }
  Span span("tpu::fallback", [&] {
    return Note{schema.name() + ": " + reason, "use another op or dtype, or write a custom op"};
  });
  at::AutoDispatchBelowADInplaceOrView below_autograd;
  trace::Stack arguments = torch::jit::pop(stack, schema.arguments().size());
  c10::Device device = DeviceOf(arguments, originals);
  trace::Stack copies = OnCpu(schema, arguments, device);

  // The CPU runs before the report, so that bad input gets the CPU's own error and is not taken for
  // a missing op.
  trace::Stack results = copies;
  op.callBoxed(results);
  Report(schema.name(), reason);

  for (size_t i = 0; i < arguments.size(); ++i) {
    bool is_declared = schema.is_mutable({c10::SchemaArgType::input, i});
    if (is_declared || std::ranges::count(also_written, i) > 0) CopyBack(arguments[i], copies[i]);
  }
  std::vector<at::Tensor> on_cpu = trace::TensorsIn(copies);
  for (size_t i = 0; i < results.size(); ++i) {
    bool is_argument = schema.returns()[i].alias_info() != nullptr;
    trace::Stack moved = trace::MapTensors(results[i], [&](const at::Tensor& tensor) {
      for (size_t j = 0; is_argument && j < on_cpu.size(); ++j) {
        if (tensor.is_same(on_cpu[j])) return originals[j];
      }
      return tensor.is_nested() ? MoveNested(tensor, device) : tensor.to(device);
    });
    stack.push_back(std::move(moved[0]));
  }
}

void BorrowKernels(torch::Library& library, const std::string& names, c10::DispatchKey owner) {
  for (const std::string& name : SplitNames(names)) {
    library.impl(name.c_str(),
                 torch::CppFunction::makeFromBoxedFunctor(std::make_unique<BorrowedKernel>(owner)));
  }
}

void RegisterFallback() {
  using enum c10::DispatchKey;
  for (c10::DispatchKey key : {PrivateUse1, SparsePrivateUse1, SparseCsrPrivateUse1,
                               QuantizedPrivateUse1, NestedTensorPrivateUse1}) {
    device::NewLibrary("_", key).fallback(torch::CppFunction::makeFromBoxedFunction<MissingOp>());
  }
  std::vector<c10::OperatorName> names = c10::Dispatcher::singleton().getAllOpNames();
  BypassDenseComposites(names, SparsePrivateUse1, SparseCPU);
  BypassDenseComposites(names, SparseCsrPrivateUse1, SparseCsrCPU);
  BypassDenseComposites(names, QuantizedPrivateUse1, QuantizedCPU);
  BypassDenseComposites(names, NestedTensorPrivateUse1, NestedTensorCPU);
}

}  // namespace torch_tpu::dispatch
