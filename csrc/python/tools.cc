#include "python/tools.h"

#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/pybind.h>

#include "base/activity.h"
#include "base/settings.h"
#include "device/runtime.h"
#include "device/state.h"
#include "hlo/syntax.h"
#include "pjrt/client.h"
#include "pjrt/profiler.h"
#include "pjrt/topology.h"
#include "tools/plan.h"

namespace torch_tpu::python {
namespace {

namespace py = pybind11;
using tools::Planner;
using Options = std::map<std::string, std::string>;
using ReleasesGil = py::call_guard<py::gil_scoped_release>;

py::list EntriesOf(const Journal& journal) {
  py::list entries;
  for (const auto& [key, total] : journal.Totals()) {
    const auto& [site, name, detail, advice] = key;
    Site where = site ? *site : Site();
    entries.append(py::make_tuple(where.file, where.line, where.inside, name, detail, advice,
                                  total.count, total.seconds));
  }
  return entries;
}

py::dict AsDict(const Planner::Census& census) {
  py::dict counts;
  for (const auto& [type, count] : census)
    counts[py::make_tuple(py::tuple(py::cast(type.shape)), type.dtype)] = count;
  return counts;
}

py::list LaunchesOf(const Planner& planner) {
  py::list launches;
  for (const auto& [program, before, arguments, added, flops] : planner.launches())
    launches.append(py::make_tuple(program, AsDict(before), AsDict(arguments), AsDict(added),
                                   flops.once, flops.repeated));
  return launches;
}

py::dict Paths() {
  using py::literals::operator""_a;
  Settings chosen = pjrt::HasClient() ? settings() : ReadSettings();
  const auto& cache = chosen.cache_directory;
  return py::dict("plugin"_a = py::bytes(chosen.plugin_path),
                  "cache"_a = py::bytes(cache ? cache->string() : ""));
}

}  // namespace

void DefineTools(py::module_& module) {
  py::class_<Journal>(module, "Journal").def(py::init()).def("entries", EntriesOf);

  py::class_<Planner, std::shared_ptr<Planner>>(module, "Planner")
      .def("programs", &Planner::programs)
      .def("launches", LaunchesOf)
      .def("launch_count", [](const Planner& planner) { return planner.launches().size(); })
      .def("census", [](const Planner& planner) { return AsDict(planner.Count()); });
  module.def("begin_plan", tools::BeginPlan, ReleasesGil());
  module.def("end_plan", tools::EndPlan, ReleasesGil());
  module.def("is_planning", device::IsPlanning);
  module.def("type_name", [](Dims shape, DType dtype) {
    return hlo::syntax::TypeName({std::move(shape), dtype});
  });
  py::class_<pjrt::Topology>(module, "Topology")
      .def(py::init<std::string, std::string, Options>(), py::arg("plugin"), py::arg("name"),
           py::arg("options") = Options())
      .def("memory_bytes", &pjrt::Topology::MemoryBytes)
      .def("compile", &pjrt::Topology::Compile, ReleasesGil());

  py::class_<pjrt::Profiler>(module, "Profiler")
      .def(py::init([](const std::string& plugin) { return pjrt::Profiler(pjrt::Plugin(plugin)); }))
      .def("stop", [](pjrt::Profiler& profiler) { return py::bytes(profiler.Stop()); });
  module.def("utilization", [](c10::DeviceIndex index) {
    return device::DeviceState::At(device::Canonical(index)).Utilization();
  });

  module.def("paths", Paths);
  module.def(
      "plugin_version",
      [] {
        const pjrt::Client& client = pjrt::client();
        return client.platform() + ", " + client.Version();
      },
      ReleasesGil());
}

}  // namespace torch_tpu::python
