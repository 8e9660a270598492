#include <pybind11/chrono.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/pybind.h>

#include "base/metrics.h"
#include "base/settings.h"
#include "cache/executables.h"
#include "device/allocator.h"
#include "device/generator.h"
#include "device/runtime.h"
#include "device/tensor.h"
#include "dispatch/autocast.h"
#include "dispatch/composites.h"
#include "dispatch/copy.h"
#include "dispatch/fallback.h"
#include "dispatch/phase.h"
#include "dispatch/record.h"
#include "dispatch/transformer.h"
#include "distributed/backend.h"
#include "distributed/launch.h"
#include "distributed/store.h"
#include "pjrt/client.h"
#include "python/callback.h"
#include "python/interpreter.h"
#include "python/tools.h"
#include "tape/tape.h"
#include "tools/plan.h"
#include "tools/profiler.h"
#include "trace/overload.h"
#include "trace/trace.h"

namespace torch_tpu::python {
namespace {

using device::TensorList;

void Register(std::string cpu_plugin, std::string libtpu, int tpu_devices, std::string tpu_kind) {
  installation() = {std::move(cpu_plugin), std::move(libtpu), tpu_devices, std::move(tpu_kind)};
  pjrt::BeforeStart() = distributed::PrepareLibtpu;
  device::RegisterAllocator();
  device::RegisterRuntime();
  device::RegisterTensorOps();
  device::RegisterCopies();
  device::RegisterLowerings();
  device::RegisterComposites();
  device::RegisterTransformerOps();
  device::RegisterFallback();
  device::RegisterAutocast();
  device::RegisterProfiler();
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
      "padding_failures"_a = all.padding_failures.load());
}

std::string DeviceName(c10::DeviceIndex index) {
  device::RequireDevice(index);
  if (auto planner = device::PlannerOf(index)) return "TPU " + planner->chip() + " (planned)";
  const pjrt::Client& client = pjrt::client();
  if (client.platform() == "cpu") return "XLA CPU plugin (not a TPU)";
  return client.Kind(client.devices()[index]);
}

template <typename Action>
void OnEveryTape(const Action& action) {
  if (!pjrt::HasClient() || pjrt::IsForkedChild()) return;
  for (int index = 0; index < device::DeviceCount(); ++index) action(graph::Tape::Lock(index));
}

void CutAll() {
  OnEveryTape([](const graph::Tape::Access& tape) { tape->Launch("a setting changes"); });
}

// Other threads' devices are in the middle of steps of their own.
template <typename Action>
void OnOwnTapes(const Action& action) {
  OnEveryTape([&](const graph::Tape::Access& tape) {
    if (tape->latest_thread() == graph::CurrentThread()) action(tape);
  });
}

void CutOwn(const std::string& reason) {
  OnOwnTapes([&](const graph::Tape::Access& tape) { tape->Cut(reason.c_str()); });
}

// An optimizer makes its state from the first gradients, so it has to know that they are good.
void BeginStep(bool is_first) {
  if (is_first) {
    OnOwnTapes([](const graph::Tape::Access& tape) {
      tape->executor().Finish();
      tape->queue().Wait();
      tape->executor().faults().RaiseIfTrainingStops();
    });
  }
  device::IsInOptimizerStep() = true;
}

void EndStep() {
  device::IsInOptimizerStep() = false;
  OnOwnTapes([](const graph::Tape::Access& tape) { tape->EndPhase("an optimizer steps"); });
}

void ForgetExecutables() {
  OnEveryTape([](const graph::Tape::Access& tape) {
    tape->executor().Finish();
    tape->executor().programs().ForgetFailures();
  });
  cache::ForgetExecutables();
}

// Other ranks may be counting on what has been launched. Returns the errors that nobody has seen.
std::vector<std::string> Finish(bool makes_checks) {
  PrepareExit();
  std::vector<std::string> messages;
  OnEveryTape([&](const graph::Tape::Access& tape) {
    if (makes_checks && tape->has_open_checks()) tape->Launch("the process ends");
    tape->queue().Wait();
    for (const graph::FaultRef& fault : tape->executor().faults().Unreported()) {
      if (fault->is_reported) continue;
      fault->MarkReported();
      messages.push_back(fault->Message());
    }
  });
  if (!messages.empty()) FailAtExit();
  return messages;
}

// Returns the previous choice.
int SetMode(int mode) {
  CutAll();
  return static_cast<int>(std::exchange(settings().mode, static_cast<Mode>(mode)));
}

int SetFallback(int fallback) {
  return static_cast<int>(std::exchange(settings().fallback, static_cast<Fallback>(fallback)));
}

int SetBuckets(int buckets) {
  CutAll();
  return static_cast<int>(std::exchange(settings().buckets, static_cast<Buckets>(buckets)));
}

void SaveProgramsIn(std::optional<std::string> directory) {
  cache::SaveProgramsIn(std::move(directory));
}

// Returns the results, or why the function cannot be captured for these arguments.
std::variant<TensorList, std::string> CallFunction(
    const device::Overload& function, const TensorList& inputs, const TensorList& mutated,
    const std::vector<std::variant<bool, int64_t, double>>& numbers) {
  c10::impl::GenericList scalars(c10::NumberType::get());
  for (const auto& number : numbers)
    std::visit([&](auto value) { scalars.push_back(value); }, number);
  device::Stack stack = {inputs, mutated, scalars};
  try {
    device::Record(function, stack);
  } catch (const device::Refusal& refusal) {
    return refusal.msg();
  }
  TensorList results;
  for (const c10::IValue& result : stack[0].toListRef()) results.push_back(result.toTensor());
  return results;
}

void CallStablehlo(const TensorList& operands, const TensorList& results, const std::string& symbol,
                   const std::string& library) {
  device::Record("call", {operands, results, symbol, library});
}

// Compiling the user's own text gives errors with the user's own line numbers.
void Validate(const std::string& stablehlo) {
  const lower::Context* context = lower::Context::Current();
  bool runs_here = !(context && context->is_exporting) && !device::IsPlanning();
  if (runs_here) cache::GetOrCompile(stablehlo, Hash().Add(stablehlo), {}, {"a custom op"});
}

TensorList Branch(const at::Tensor& condition, py::function if_true, py::function if_false) {
  return device::Branch(condition, AsTensorFunction(if_true), AsTensorFunction(if_false));
}

TensorList Loop(const TensorList& initial, py::function condition, py::function body) {
  return device::Loop(initial, AsTensorFunction(condition), AsTensorFunction(body));
}

std::string Export(py::function function, const TensorList& examples,
                   const std::vector<std::string>& names) {
  return device::Export(AsTensorFunction(function), examples, names);
}

c10::intrusive_ptr<c10d::Backend> NewBackend(c10::intrusive_ptr<c10d::Backend> gloo,
                                             c10::intrusive_ptr<c10d::Store> store,
                                             std::chrono::milliseconds timeout) {
  return distributed::NewBackend({std::move(gloo), std::move(store), timeout});
}

void Define(py::module_& module) {
  // Whatever can wait for a tape lets go of the GIL, and raises PyTorch's own exception types.
  auto waiting = [](auto* function) { return torch::wrap_pybind_function_no_gil(*function); };

  module.def("lend_interpreter", LendInterpreter);
  module.def("register_device", Register);
  module.def("register_decomposition", [](const std::string& name, py::function function) {
    device::RegisterDecomposition(name, AsDecomposition(std::move(function)));
  });
  module.def("registered_overloads", device::RegisteredOverloads);

  module.def("initialize", waiting(+[] { pjrt::client(); }));
  module.def("is_initialized", pjrt::HasClient);
  module.def("is_forked_child", pjrt::IsForkedChild);
  module.def("device_count", device::DeviceCount);
  module.def("current_device", device::CurrentDevice);
  module.def("device_name", waiting(DeviceName));
  module.def("default_generator", device::DefaultGenerator);
  module.def("seed_all_devices", device::SeedAllDevices);
  module.def("cut", waiting(CutOwn));
  module.def("begin_step", waiting(BeginStep));
  module.def("end_step", waiting(EndStep));
  module.def("require_intact", waiting(device::RequireIntact));
  module.def("finish", waiting(Finish));

  module.def("metrics", ReadMetrics);
  module.def("reset_metrics", [] { metrics().Reset(); });

  py::class_<device::Overload>(module, "Function")
      .def(py::init([](py::function body) { return device::NewFunction(AsDecomposition(body)); }))
      .def("__call__", waiting(CallFunction));
  module.def("is_capturing", [] { return device::Trace::Current() != nullptr; });
  module.def("branch", torch::wrap_pybind_function(Branch));
  module.def("loop", torch::wrap_pybind_function(Loop));
  module.def("export", torch::wrap_pybind_function(Export));
  module.def("call_stablehlo", waiting(CallStablehlo));
  module.def("validate", waiting(Validate));

  module.def("unused_part", waiting(distributed::UnusedPart));
  module.def("new_backend", waiting(NewBackend));
  module.def("new_simulated_backend", [](c10::intrusive_ptr<c10d::Backend> ranks) {
    return distributed::NewBackend({std::move(ranks)});
  });

  module.def("set_mode", waiting(SetMode));
  module.def("set_fallback", waiting(SetFallback));
  module.def("set_buckets", waiting(SetBuckets));
  module.def("forget_executables", waiting(ForgetExecutables));
  module.def("save_programs_in", SaveProgramsIn);
  DefineTools(module);
}

}  // namespace
}  // namespace torch_tpu::python

PYBIND11_MODULE(_C, module) { torch_tpu::python::Define(module); }
