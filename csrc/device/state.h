#pragma once

#include <ATen/core/Generator.h>

#include "execute/executor.h"
#include "tape/recorder.h"

namespace torch_tpu::trace {
struct Signature;
}

namespace torch_tpu::device {

// All that the backend keeps for one device. One lock guards it, and the data of every storage on
// the device. No thread takes the locks of two devices at once.
class DeviceState {
 public:
  // Holds the device's lock. A call that waits releases the lock meanwhile, so anything that was
  // read before such a call may have changed after it.
  class Access {
   public:
    explicit Access(DeviceState& state) : state_(&state), lock_(state.mutex_) {}
    DeviceState* operator->() const { return state_; }

   private:
    DeviceState* state_;
    std::unique_lock<DeviceMutex> lock_;
  };

  // Starts the plugin if need be.
  static Access Lock(c10::DeviceIndex index);
  // For the members that need no lock. It does not start the plugin.
  static DeviceState& At(c10::DeviceIndex index);
  // The devices on which the calling thread has recorded ops.
  static std::vector<c10::DeviceIndex> UsedByThisThread();
  // For the end of the process: keeps every thread off the devices for good. Returns false if a
  // device is in use.
  static bool CloseAll();

  explicit DeviceState(c10::DeviceIndex index);

  // The accessors in this group need no lock.
  const at::Generator& default_generator() const { return default_generator_; }
  // The bytes of the live storages, whether or not they have been computed yet.
  Gauge& storage_bytes() { return storage_bytes_; }
  execute::DeviceMemory& memory() { return executor_.memory(); }
  double Utilization() { return executor_.queue().timeline().Utilization(); }
  int64_t LargestTensorBytes();
  bool is_planning() const { return is_planning_; }

  DeviceMutex& mutex() { return mutex_; }
  tape::Recorder& recorder() { return recorder_; }
  execute::Executor& executor() { return executor_; }
  // The executor, or the planner within a plan.
  tape::Runner& runner() { return recorder_.runner(); }
  // Null ends the plan.
  void SetPlanner(std::shared_ptr<tape::Runner> planner);
  FunctionLru<std::shared_ptr<const trace::Signature>>& signatures() { return signatures_; }
  // Counts the constant offsets that one kind of call has been lowered for.
  Lru<int>& offset_counts() { return offset_counts_; }

  // Call it once a recorded op's results are in their storages.
  void FinishOp();
  tape::DataRef Upload(const Type& type, const Sharding& sharding, const tape::HostArray& host);
  // Waits for this array alone, and raises its fault. With an owner of the host's memory, it only
  // starts the copy.
  void Download(const tape::DataRef& data, const tape::HostArray& host);
  // Waits until the array has come this far, and raises the fault that it has by then.
  void Require(const tape::DataRef& data, tape::Progress progress, tape::CutReason reason);

  // Waits as the reason's rule says, and raises a fault of this thread that is still unreported.
  void Synchronize(tape::CutReason reason);
  // Waits for this work, and then raises such a fault.
  void Synchronize(const tape::Work& work);
  // Returns whether the work has finished, and raises if a non-blocking copy has failed.
  bool Query(const tape::Work& work);
  // Cuts after a backward pass or an optimizer's step, and raises a fault that has reached it. The
  // host waits only if the device has checks to make, or a program to run for the first time.
  void EndPhase(tape::CutReason reason, tape::ThreadId thread);
  void RaiseIfTrainingStops(tape::ThreadId thread);
  // Does nothing if `fault` is null.
  void Raise(const tape::FaultRef& fault);

 private:
  // Raises a fault of this thread, or one that has spoiled any thread's non-blocking copy.
  void RaiseUnreported();

  c10::DeviceIndex index_;
  DeviceMutex mutex_;
  execute::Executor executor_;
  std::shared_ptr<tape::Runner> planner_;
  tape::Recorder recorder_{executor_};
  FunctionLru<std::shared_ptr<const trace::Signature>> signatures_;
  Lru<int> offset_counts_{4096};

  at::Generator default_generator_;
  Gauge storage_bytes_;
  // Zero until the plugin has been asked.
  std::atomic<int64_t> largest_tensor_bytes_ = 0;
  std::atomic<bool> is_planning_ = false;
};

}  // namespace torch_tpu::device
