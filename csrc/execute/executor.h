#pragma once

#include "execute/uploads.h"

namespace torch_tpu::execute {

// Runs recordings and transfers on one device. Making one does not start the plugin.
class Executor final : public Runner {
 public:
  Executor(int device, DeviceMutex& mutex);

  void Submit(Recording recording, Discarded discarded) override;
  void Await(const Work& work, Progress progress) override;
  bool HasFinished(const Work& work) override;
  bool AwaitsOutcome(const Work& work) const override { return scheduler_.AwaitsOutcome(work); }

  DataRef Upload(const Type& type, const Sharding& sharding, const HostArray& host) override;
  FaultRef Download(const DataRef& data, const HostArray& host) override;
  DataRef Receive(const Data& data) override;
  DataRef Retype(const DataRef& data, const Type& type) override;

  std::string DeviceName() const override;
  MemoryInfo Memory(int64_t /*allocated_bytes*/) const override { return memory_.Info(); }
  bool JoinsSteps() const override { return true; }
  int64_t MemoryBytes() const override { return memory_.total_bytes(); }
  int64_t LargestTensorBytes() const override { return memory_.Info().total; }

  // Unlike `Upload`, this keeps the lock, so it is for small arrays only.
  DataRef UploadUnderLock(const Type& type, const void* host) {
    return uploads_.UploadPadded(type, host, nullptr);
  }
  std::shared_ptr<const Timer> StartTimer();
  // For the end of the process: launches nothing more by itself, and waits for what is in flight.
  void Shutdown();
  bool IsIdle();

  Faults& faults() { return faults_; }
  DeviceMemory& memory() { return memory_; }
  Queue& queue() { return queue_; }
  Transfers& transfers() { return transfers_; }
  RuntimeScalars& scalars() { return shared_.scalars; }
  Partitioner& partitioner() { return shared_.partitioner; }
  ProgramCache& programs() { return shared_.programs; }

 private:
  bool AdvanceInBackground();
  void LeaveRestToBackground();
  // Copies a resident array to the host. It releases the lock, and waits with no deadline.
  void CopyToHost(const Data& data, void* host);

  DeviceMutex& mutex_;
  Faults faults_;
  DeviceMemory memory_;
  Background background_;
  Queue queue_;
  Shared shared_;
  Scheduler scheduler_;
  Transfers transfers_;
  Uploads uploads_;
};

}  // namespace torch_tpu::execute
