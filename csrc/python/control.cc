#include "python/control.h"

#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/pybind.h>

#include "base/settings.h"
#include "device/runtime.h"
#include "device/state.h"
#include "dispatch/phase.h"
#include "padding/buckets.h"
#include "pjrt/client.h"
#include "python/interpreter.h"

namespace torch_tpu::python {
namespace {

using device::DeviceState;
using tape::CutReason;
using tape::Progress;
using tape::Work;
using DeviceAction = c10::function_ref<void(const DeviceState::Access&)>;

void OnEveryDevice(DeviceAction action) {
  if (!pjrt::HasClient() || pjrt::IsForkedChild()) return;
  for (c10::DeviceIndex index = 0; index < device::DeviceCount(); ++index) {
    action(DeviceState::Lock(index));
  }
}

// Other threads' devices are in the middle of steps of their own, and are left alone.
void OnOwnDevices(DeviceAction action) {
  if (pjrt::IsForkedChild()) return;
  for (c10::DeviceIndex index : DeviceState::UsedByThisThread()) action(DeviceState::Lock(index));
}

void Report(CutReason reason, uint64_t graph) {
  OnOwnDevices(
      [&](const DeviceState::Access& state) { state->recorder().Report({reason, graph}); });
}

// An optimizer makes its state from the first gradients, so it has to know that they are good.
void BeginStep(bool is_first) {
  if (is_first) {
    OnOwnDevices([](const DeviceState::Access& state) {
      state->recorder().Report(CutReason::kStepMayFail);
      state->runner().Await(Work::OfThread(tape::CurrentThread()), Progress::kFinished);
      state->RaiseIfTrainingStops(tape::CurrentThread());
    });
  }
  dispatch::IsInOptimizerStep() = true;
}

void EndStep() {
  dispatch::IsInOptimizerStep() = false;
  OnOwnDevices([](const DeviceState::Access& state) {
    state->EndPhase(CutReason::kOptimizerSteps, tape::CurrentThread());
  });
}

// Other ranks may be counting on what has been launched. Returns the errors that nobody has seen.
std::vector<std::string> Finish(bool makes_checks) {
  PrepareExit();
  std::vector<std::string> messages;
  OnEveryDevice([&](const DeviceState::Access& state) {
    bool has_checks =
        state->recorder().HasChecksOnDevice() || state->runner().AwaitsOutcome(Work::All());
    if (makes_checks && has_checks) state->recorder().Report(CutReason::kExit);
    state->executor().Shutdown();
    for (const tape::FaultRef& fault : state->executor().faults().Unreported()) {
      if (fault->is_reported) continue;
      fault->MarkReported();
      messages.push_back(fault->Message());
    }
  });
  if (!messages.empty()) FailAtExit();
  return messages;
}

void ForgetExecutables() {
  OnEveryDevice([](const DeviceState::Access& state) {
    state->runner().Await(Work::All(), Progress::kLaunched);
    state->executor().programs().ForgetFailures();
  });
  cache::ForgetExecutables();
}

void CutForSetting() {
  OnEveryDevice(
      [](const DeviceState::Access& state) { state->recorder().Report(CutReason::kSetting); });
}

// Each setter returns the previous choice.
int SetMode(int mode) {
  CutForSetting();
  return static_cast<int>(std::exchange(settings().mode, static_cast<Mode>(mode)));
}

int SetFallback(int fallback) {
  return static_cast<int>(std::exchange(settings().fallback, static_cast<Fallback>(fallback)));
}

int SetBuckets(int buckets) {
  CutForSetting();
  return static_cast<int>(std::exchange(settings().buckets, static_cast<Buckets>(buckets)));
}

// The work that has been recorded so far comes under the previous choice.
void LaunchAll() {
  CutForSetting();
  OnEveryDevice([](const DeviceState::Access& state) {
    state->runner().Await(Work::All(), Progress::kLaunched);
  });
}

void SetCompilationAllowed(bool is_allowed) {
  LaunchAll();
  settings().allows_compilation = is_allowed;
}

bool SetWarmingUp(bool is_warming_up) {
  return std::exchange(settings().is_warming_up, is_warming_up);
}

void ForgetPrograms() {
  LaunchAll();
  OnEveryDevice(
      [](const DeviceState::Access& state) { state->executor().programs().ForgetPrograms(); });
}

}  // namespace

void DefineControl(pybind11::module_& module) {
  namespace py = pybind11;
  auto waiting = [](auto* function) { return torch::wrap_pybind_function_no_gil(*function); };

  py::enum_<CutReason>(module, "CutReason")
      .value("GRAPH_BEGINS", CutReason::kGraphBegins)
      .value("GRAPH_ENDS", CutReason::kGraphEnds)
      .value("FORWARD_GRAPH_ENDS", CutReason::kForwardGraphEnds)
      .value("BACKWARD_GRAPH_BEGINS", CutReason::kBackwardGraphBegins)
      .value("MARK_STEP", CutReason::kMarkStep)
      .value("PLAN", CutReason::kPlan);
  module.def("cut", waiting(Report), py::arg("reason"), py::arg("graph") = 0);
  module.def("begin_step", waiting(BeginStep));
  module.def("end_step", waiting(EndStep));
  module.def("finish", waiting(Finish));

  module.def("set_mode", waiting(SetMode));
  module.def("set_fallback", waiting(SetFallback));
  module.def("set_buckets", waiting(SetBuckets));
  module.def("forget_executables", waiting(ForgetExecutables));

  module.def("set_compilation_allowed", waiting(SetCompilationAllowed));
  module.def("is_compilation_allowed", waiting(+[] { return settings().allows_compilation; }));
  module.def("set_warming_up", waiting(SetWarmingUp));
  module.def("forget_programs", waiting(ForgetPrograms));
  module.def("finest_bucket", padding::FineBucket);
}

}  // namespace torch_tpu::python
