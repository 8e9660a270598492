#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/pybind.h>

#include "base/metrics.h"
#include "base/settings.h"
#include "cache/executables.h"
#include "device/allocator.h"
#include "device/autocast.h"
#include "device/composites.h"
#include "device/copy.h"
#include "device/fallback.h"
#include "device/generator.h"
#include "device/overload.h"
#include "device/runtime.h"
#include "device/tensor.h"
#include "device/transformer.h"
#include "graph/tape.h"
#include "pjrt/client.h"
#include "python/decomposition.h"

namespace torch_tpu::python {
namespace {

void Register(std::string cpu_plugin, std::string libtpu, int tpu_devices) {
  installation() = {std::move(cpu_plugin), std::move(libtpu), tpu_devices};
  device::RegisterAllocator();
  device::RegisterRuntime();
  device::RegisterTensorOps();
  device::RegisterCopies();
  device::RegisterLowerings();
  device::RegisterComposites();
  device::RegisterTransformerOps();
  device::RegisterFallback();
  device::RegisterAutocast();
}

py::dict ReadMetrics() {
  using py::literals::operator""_a;
  Metrics& all = metrics();
  std::scoped_lock lock(all.fallbacks_mutex);
  return py::dict(
      "compilations"_a = all.compilations.load(), "compile_seconds"_a = all.compile_seconds.load(),
      "cache_hits"_a = all.cache_hits.load(), "disk_cache_hits"_a = all.disk_cache_hits.load(),
      "executions"_a = all.executions.load(), "bytes_to_device"_a = all.bytes_to_device.load(),
      "bytes_to_host"_a = all.bytes_to_host.load(), "cpu_fallbacks"_a = all.cpu_fallbacks);
}

std::string DeviceName(c10::DeviceIndex index) {
  device::RequireDevice(index);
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
  OnEveryTape([](const graph::Tape::Access& tape) { tape->Cut(); });
}

void WaitForLaunchedWork() {
  OnEveryTape([](const graph::Tape::Access& tape) { tape->queue().Wait(); });
}

// Returns the previous choice.
int SetMode(int mode) {
  CutAll();
  return static_cast<int>(std::exchange(settings().mode, static_cast<Mode>(mode)));
}

int SetFallback(int fallback) {
  return static_cast<int>(std::exchange(settings().fallback, static_cast<Fallback>(fallback)));
}

void SaveProgramsIn(std::optional<std::string> directory) {
  cache::SaveProgramsIn(std::move(directory));
}

void Define(py::module_& module) {
  // Whatever can wait for a tape lets go of the GIL, and raises PyTorch's own exception types.
  auto waiting = [](auto* function) { return torch::wrap_pybind_function_no_gil(*function); };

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
  module.def("cut", waiting(CutAll));
  module.def("wait_for_launched_work", waiting(WaitForLaunchedWork));

  module.def("metrics", ReadMetrics);
  module.def("reset_metrics", [] { metrics().Reset(); });

  module.def("set_mode", waiting(SetMode));
  module.def("set_fallback", waiting(SetFallback));
  module.def("save_programs_in", SaveProgramsIn);
  module.def("compile_for_topology", waiting(pjrt::CompileForTopology));
}

}  // namespace
}  // namespace torch_tpu::python

PYBIND11_MODULE(_C, module) { torch_tpu::python::Define(module); }
