#include "device/state.h"

#include <bitset>

#include "base/settings.h"
#include "device/capture.h"
#include "device/generator.h"
#include "device/runtime.h"

namespace torch_tpu::device {
namespace {

using tape::CutReason;
using tape::Progress;
using tape::Work;

thread_local std::bitset<kMaxDevices> used_devices;

}  // namespace

DeviceState& DeviceState::At(c10::DeviceIndex index) {
  // Never destroyed, because tensors and other threads outlive static destructors.
  static auto& states = []() -> auto& {
    auto* created = new std::vector<std::unique_ptr<DeviceState>>;
    for (c10::DeviceIndex i = 0; i < kMaxDevices; ++i) {
      created->push_back(std::make_unique<DeviceState>(i));
    }
    return *created;
  }();
  return *states.at(index);
}

DeviceState::Access DeviceState::Lock(c10::DeviceIndex index) {
  RequireDevice(index);
  return Access(At(index));
}

std::vector<c10::DeviceIndex> DeviceState::UsedByThisThread() {
  std::vector<c10::DeviceIndex> indices;
  for (c10::DeviceIndex index = 0; index < kMaxDevices; ++index) {
    if (used_devices[index]) indices.push_back(index);
  }
  return indices;
}

bool DeviceState::CloseAll() {
  for (c10::DeviceIndex index = 0; index < DeviceCount(); ++index) {
    DeviceState& state = At(index);
    if (!state.mutex_.Close() || !state.executor_.IsIdle()) return false;
  }
  return true;
}

DeviceState::DeviceState(c10::DeviceIndex index)
    : index_(index), executor_(index, mutex_), default_generator_(NewGenerator(index)) {
  default_generator_.seed();
}

int64_t DeviceState::LargestTensorBytes() {
  if (largest_tensor_bytes_ == 0) largest_tensor_bytes_ = executor_.LargestTensorBytes();
  return largest_tensor_bytes_;
}

void DeviceState::SetPlanner(std::shared_ptr<tape::Runner> planner) {
  recorder_.SetRunner(planner ? *planner : executor_);
  largest_tensor_bytes_ = runner().LargestTensorBytes();
  is_planning_ = planner != nullptr;
  planner_ = std::move(planner);
}

void DeviceState::FinishOp() {
  used_devices[index_] = true;
  recorder_.FinishOp();
  if (settings().mode == Mode::kBlocking) Raise(executor_.faults().FirstOf(tape::CurrentThread()));
}

tape::DataRef DeviceState::Upload(const Type& type, const Sharding& sharding,
                                  const tape::HostArray& host) {
  recorder_.ReportUpload(type);
  try {
    return runner().Upload(type, sharding, host);
  } catch (const c10::OutOfMemoryError&) {
    // Deleted tensors keep their memory until the ops that read them have run.
    recorder_.Report(CutReason::kOutOfMemory);
    cache::ReleaseIdleExecutables();
    return runner().Upload(type, sharding, host);
  }
}

void DeviceState::Download(const tape::DataRef& data, const tape::HostArray& host) {
  recorder_.Need(*data, host.owner ? CutReason::kCopy : CutReason::kRead);
  Raise(runner().Download(data, host));
  if (host.owner) return runner().Await(Work::OfThread(tape::CurrentThread()), Progress::kQueued);
  // As on CUDA, a copy that blocks also completes the thread's earlier non-blocking ones.
  executor_.transfers().AwaitDownloadsOf(tape::CurrentThread());
  Raise(executor_.faults().SpoilerOfCopy(tape::CurrentThread()));
}

void DeviceState::Require(const tape::DataRef& data, Progress progress, CutReason reason) {
  Capture::Forbid("Saving a tensor, or sending it to another device,");
  recorder_.Need(*data, reason);
  runner().AwaitProducer(*data, progress);
  Raise(data->FaultFor(tape::CurrentThread()));
}

void DeviceState::Synchronize(CutReason reason) {
  Capture::Forbid("Waiting for the device");
  recorder_.Report(reason);
  RaiseUnreported();
}

void DeviceState::Synchronize(const Work& work) {
  Capture::Forbid("Waiting for the device");
  runner().Await(work, Progress::kFinished);
  RaiseUnreported();
}

void DeviceState::RaiseUnreported() {
  Raise(executor_.faults().FirstOf(tape::CurrentThread()));
  Raise(executor_.faults().SpoilerOfCopy(std::nullopt));
}

bool DeviceState::Query(const Work& work) {
  if (!runner().HasFinished(work)) return false;
  Raise(executor_.faults().SpoilerOfCopy(std::nullopt));
  return true;
}

void DeviceState::EndPhase(CutReason reason, tape::ThreadId thread) {
  recorder_.Report(reason, thread);
  Work own = Work::OfThread(thread);
  if (executor_.faults().FirstOf(thread) || runner().AwaitsOutcome(own)) {
    recorder_.Report(CutReason::kStepMayFail, thread);
  }
  if (runner().AwaitsOutcome(own)) runner().Await(own, Progress::kFinished);
  RaiseIfTrainingStops(thread);
}

void DeviceState::RaiseIfTrainingStops(tape::ThreadId thread) {
  if (!executor_.faults().StopperOf(thread)) return;
  recorder_.Report(CutReason::kFault);
  executor_.faults().RaiseIfTrainingStops(thread);
}

void DeviceState::Raise(const tape::FaultRef& fault) {
  if (!fault) return;
  // An update that was called before the exception has to see the fault as unreported, or else it
  // would run on the last good value.
  if (!fault->is_reported) recorder_.Report(CutReason::kFault);
  fault->Raise();
}

}  // namespace torch_tpu::device
