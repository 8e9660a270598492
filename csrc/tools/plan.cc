#include "tools/plan.h"

#include "device/allocator.h"
#include "device/runtime.h"
#include "tape/tape.h"

namespace torch_tpu::device {
namespace {

using graph::DataRef;
using graph::Tape;

std::atomic<bool> is_planning = false;

}  // namespace

std::vector<std::shared_ptr<graph::Planner>> BeginPlan(const std::string& chip,
                                                       int64_t capacity_bytes) {
  TORCH_CHECK(!is_planning, "a plan is being made already");
  // First, so that an error leaves no device planning.
  for (int device = 0; device < DeviceCount(); ++device)
    Tape::Lock(device)->Synchronize("a plan begins");
  is_planning = true;

  std::vector<std::shared_ptr<graph::Planner>> planners;
  for (int device = 0; device < DeviceCount(); ++device) {
    auto planner =
        planners.emplace_back(std::make_shared<graph::Planner>(device, chip, capacity_bytes));
    auto tape = Tape::Lock(device);
    tape->planner() = planner;
    // Storages that share their data go on doing so.
    std::map<const graph::Data*, DataRef> stand_ins;
    ForEachStorage(device, [&](graph::Storage& storage) {
      storage.unplanned = storage.data;
      if (!storage.data || !storage.data->buffer()) return;
      DataRef& stand_in = stand_ins[storage.data.get()];
      if (!stand_in) stand_in = planner->StandInFor(storage.data->type(), storage.data);
      stand_in->host_value = storage.data->host_value;
      storage.data = stand_in;
    });
  }
  return planners;
}

void EndPlan() {
  c10::Error error("it was made within torch.tpu.plan, where nothing runs");
  for (int device = 0; device < DeviceCount(); ++device) {
    auto never_run =
        std::make_shared<graph::Fault>(std::make_exception_ptr(error), graph::CurrentThread());
    never_run->MarkReported();
    auto tape = Tape::Lock(device);
    // Nothing needs the results, and the plan must end.
    try {
      tape->Cut("a plan ends");
    } catch (...) {  // NOLINT(bugprone-empty-catch)
    }
    tape->planner() = nullptr;
    ForEachStorage(device, [&](graph::Storage& storage) {
      if (storage.data && storage.data->stand_in) {
        storage.data->stand_in = nullptr;
        storage.data->Lose(never_run);
      }
      if (storage.unplanned) storage.data = std::move(storage.unplanned);
    });
  }
  is_planning = false;
}

bool IsPlanning() { return is_planning; }

std::shared_ptr<graph::Planner> PlannerOf(int device) {
  return is_planning ? Tape::Lock(device)->planner() : nullptr;
}

}  // namespace torch_tpu::device
