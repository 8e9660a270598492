#include "tools/plan.h"

#include "device/allocator.h"
#include "device/runtime.h"
#include "device/state.h"

namespace torch_tpu::tools {

using device::DeviceState;

std::vector<std::shared_ptr<Planner>> BeginPlan(const std::string& chip, int64_t capacity_bytes) {
  TORCH_CHECK(!device::IsPlanning(), "a plan is being made already");
  // This comes first, so that an error leaves no device planning.
  for (c10::DeviceIndex index = 0; index < device::DeviceCount(); ++index) {
    DeviceState::Lock(index)->Synchronize(tape::CutReason::kPlan);
  }

  std::vector<std::shared_ptr<Planner>> planners;
  for (c10::DeviceIndex index = 0; index < device::DeviceCount(); ++index) {
    DeviceState::Access state = DeviceState::Lock(index);
    auto planner = std::make_shared<Planner>(state->executor(), chip, capacity_bytes);
    planners.push_back(planner);
    state->SetPlanner(planner);
    // Storages that share their data go on doing so.
    std::map<const tape::Data*, tape::DataRef> fakes;
    device::ForEachStorage(index, [&](device::Storage& storage) {
      storage.unplanned = storage.data;
      if (!storage.data || !storage.data->buffer()) return;
      tape::DataRef& fake = fakes[storage.data.get()];
      if (!fake)
        fake = planner->Fake(storage.data->type(),
                             storage.data->sharding().FittedTo(storage.data->type().shape),
                             storage.data);
      fake->on_host.value = storage.data->on_host.value;
      storage.data = fake;
    });
  }
  return planners;
}

void EndPlan() {
  c10::Error error("it was made within torch.tpu.plan, where nothing runs");
  for (c10::DeviceIndex index = 0; index < device::DeviceCount(); ++index) {
    auto never_run =
        std::make_shared<tape::Fault>(std::make_exception_ptr(error), tape::CurrentThread());
    never_run->MarkReported();
    DeviceState::Access state = DeviceState::Lock(index);
    // Nothing needs the results, and the plan must end.
    try {
      state->recorder().Report(tape::CutReason::kPlan);
    } catch (...) {  // NOLINT(bugprone-empty-catch)
    }
    state->SetPlanner(nullptr);
    device::ForEachStorage(index, [&](device::Storage& storage) {
      if (storage.data && storage.data->As<tape::Data::Planned>()) storage.data->Lose(never_run);
      if (storage.unplanned) storage.data = std::move(storage.unplanned);
    });
  }
}

}  // namespace torch_tpu::tools
