#include <pybind11/chrono.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/pybind.h>

#include "base/metrics.h"
#include "base/settings.h"
#include "cache/executables.h"
#include "device/allocator.h"
#include "device/capture.h"
#include "device/generator.h"
#include "device/runtime.h"
#include "device/state.h"
#include "device/tensor.h"
#include "dispatch/attention.h"
#include "dispatch/autocast.h"
#include "dispatch/composites.h"
#include "dispatch/copy.h"
#include "dispatch/fallback.h"
#include "dispatch/graph.h"
#include "dispatch/nested.h"
#include "dispatch/packing.h"
#include "dispatch/quantized.h"
#include "dispatch/record.h"
#include "dispatch/registry.h"
#include "dispatch/rnn.h"
#include "dispatch/sharding.h"
#include "dispatch/sparse.h"
#include "dispatch/transfer.h"
#include "dispatch/transformer.h"
#include "dispatch/transforms.h"
#include "dispatch/varlen.h"
#include "dispatch/vision.h"
#include "distributed/backend.h"
#include "distributed/launch.h"
#include "distributed/store.h"
#include "pjrt/client.h"
#include "python/callback.h"
#include "python/control.h"
#include "python/flex.h"
#include "python/interpreter.h"
#include "python/mesh.h"
#include "python/tools.h"
#include "tools/profiler.h"
#include "trace/call.h"
#include "trace/overload.h"
#include "trace/trace.h"

namespace torch_tpu::python {
namespace {

using trace::TensorList;

void Register(std::string cpu_plugin, std::string libtpu, int tpu_devices, std::string tpu_kind) {
  installation() = {std::move(cpu_plugin), std::move(libtpu), tpu_devices, std::move(tpu_kind)};
  pjrt::BeforeStart() = distributed::PrepareLibtpu;
  device::RegisterAllocator();
  device::RegisterRuntime();
  device::RegisterTensorOps();
  dispatch::RegisterCopies();
  dispatch::RegisterLowerings();
  dispatch::RegisterComposites();
  dispatch::RegisterAttention();
  dispatch::RegisterVarlenAttention();
  dispatch::RegisterPacking();
  dispatch::RegisterRecurrentLayers();
  dispatch::RegisterTransformerOps();
  dispatch::RegisterForwardDerivatives();
  dispatch::RegisterNestedOps();
  dispatch::RegisterSparseOps();
  dispatch::RegisterQuantizedOps();
  dispatch::RegisterVisionOps();
  dispatch::RegisterFallback();
  dispatch::RegisterAutocast();
  dispatch::RegisterGraph();
  dispatch::RegisterShardingOps();
  tools::RegisterProfiler();
}

py::dict ReadMetrics() {
  using py::literals::operator""_a;
  Metrics& all = metrics();
  std::scoped_lock lock(all.fallbacks_mutex);
  return py::dict(
      "compilations"_a = all.compilations.load(), "compile_seconds"_a = all.compile_seconds.load(),
      "cache_hits"_a = all.cache_hits.load(), "disk_cache_hits"_a = all.disk_cache_hits.load(),
      "executions"_a = all.executions.load(), "bytes_to_device"_a = all.bytes_to_device.load(),
      "bytes_to_host"_a = all.bytes_to_host.load(), "cpu_fallbacks"_a = all.cpu_fallbacks,
      "padding_failures"_a = all.padding_failures.load(), "collectives"_a = all.collectives.load(),
      "host_meetings"_a = all.host_meetings.load());
}

std::string DeviceName(c10::DeviceIndex index) {
  return device::DeviceState::Lock(index)->runner().DeviceName();
}

void SaveProgramsIn(std::optional<std::string> directory) {
  cache::SaveProgramsIn(std::move(directory));
}

trace::Overload NewFunction(py::function body, bool reduces_overhead) {
  using enum tape::BlockSize;
  return trace::NewFunction(AsDecomposition(body), reduces_overhead ? kFewLaunches : kQuickCompile);
}

// Returns the results, or why the function cannot be captured for these arguments.
std::variant<TensorList, std::string> CallFunction(
    const trace::Overload& function, const TensorList& inputs, const TensorList& mutated,
    const std::vector<std::variant<bool, int64_t, double>>& values) {
  c10::impl::GenericList scalars(c10::NumberType::get());
  for (const auto& number : values)
    std::visit([&](auto value) { scalars.push_back(value); }, number);
  trace::Stack stack = {inputs, mutated, scalars};
  try {
    dispatch::Record(function, stack);
  } catch (const trace::Refusal& refusal) {
    return refusal.msg();
  }
  TensorList results;
  for (const c10::IValue& result : stack[0].toListRef()) results.push_back(result.toTensor());
  return results;
}

void CallStablehlo(const TensorList& operands, const TensorList& results, const std::string& symbol,
                   const std::string& library) {
  dispatch::Record("call", {operands, results, symbol, library});
}

// Compiling the user's own text gives errors with the user's own line numbers.
void Validate(const std::string& stablehlo) {
  const lower::Context* context = lower::Context::Current();
  bool runs_here = !(context && context->is_exporting) && !device::IsPlanning();
  if (!runs_here) return;
  int64_t id = device::DeviceState::At(device::CurrentDevice()).memory().ids()[0];
  cache::GetOrCompile(stablehlo, Hash().Add(stablehlo), {id}, {"a custom op"});
}

TensorList Branch(const at::Tensor& condition, py::function if_true, py::function if_false) {
  return trace::Branch(condition, AsTensorFunction(if_true), AsTensorFunction(if_false));
}

TensorList Loop(const TensorList& initial, py::function condition, py::function body) {
  return trace::Loop(initial, AsTensorFunction(condition), AsTensorFunction(body));
}

std::string Export(py::function function, const TensorList& examples,
                   const std::vector<std::string>& names) {
  return trace::Export(AsTensorFunction(function), examples, names);
}

c10::intrusive_ptr<c10d::Backend> NewBackend(
    c10::intrusive_ptr<c10d::Backend> gloo, c10::intrusive_ptr<c10d::Store> store,
    std::chrono::milliseconds timeout, const std::optional<c10::intrusive_ptr<c10d::Backend>>& job,
    const Dims& ranks) {
  return distributed::NewBackend({std::move(gloo), std::move(store), timeout},
                                 job ? job->get() : nullptr, ranks);
}

void Define(py::module_& module) {
  // Whatever can wait for a device lets go of the GIL, and raises PyTorch's own exception types.
  auto waiting = [](auto* function) { return torch::wrap_pybind_function_no_gil(*function); };

  module.def("lend_interpreter", LendInterpreter);
  module.def("register_device", Register);
  module.def("register_decomposition", [](const std::string& name, py::function function) {
    dispatch::RegisterDecomposition(name, AsDecomposition(std::move(function)));
  });
  module.def("registered_overloads", dispatch::RegisteredOverloads);

  module.def("initialize", waiting(+[] { pjrt::client(); }));
  module.def("is_initialized", pjrt::HasClient);
  module.def("is_forked_child", pjrt::IsForkedChild);
  module.def("device_count", device::DeviceCount);
  module.def("current_device", device::CurrentDevice);
  module.def("device_name", waiting(DeviceName));
  module.def("default_generator", device::DefaultGenerator);
  module.def("seed_all_devices", device::SeedAllDevices);
  module.def("require_intact", waiting(dispatch::RequireIntact));

  module.def("set_thread_precision", [](std::optional<uint8_t> level) {
    trace::SetThreadPrecision(level ? std::optional(lower::Precision{*level}) : std::nullopt);
  });

  module.def("metrics", ReadMetrics);
  module.def("reset_metrics", [] { metrics().Reset(); });

  py::class_<trace::Overload>(module, "Function")
      .def(py::init(&NewFunction))
      .def("__call__", waiting(CallFunction));
  module.def("is_tracing", [] { return trace::Trace::Current() != nullptr; });
  module.def("is_capturing", [] { return device::Capture::Current() != nullptr; });
  module.def("branch", torch::wrap_pybind_function(Branch));
  module.def("loop", torch::wrap_pybind_function(Loop));
  module.def("export", torch::wrap_pybind_function(Export));
  module.def("call_stablehlo", waiting(CallStablehlo));
  module.def("validate", waiting(Validate));

  module.def("unused_part", waiting(distributed::FreshPrefixStore));
  module.def("new_backend", waiting(NewBackend));
  module.def("leave_jobs", waiting(distributed::LeaveJobs));
  module.def("new_simulated_backend", [](c10::intrusive_ptr<c10d::Backend> ranks) {
    return distributed::NewBackend({std::move(ranks), {}, {}});
  });

  module.def("save_programs_in", SaveProgramsIn);
  DefineControl(module);
  DefineFlex(module);
  DefineMesh(module);
  DefineTools(module);
}

}  // namespace
}  // namespace torch_tpu::python

PYBIND11_MODULE(_C, module) { torch_tpu::python::Define(module); }
