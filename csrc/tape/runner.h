#pragma once

#include "base/host_memory.h"
#include "tape/recording.h"

namespace torch_tpu::tape {

// What a cut does with ops whose results have all been deleted.
enum class Discarded : uint8_t {
  kSkipped,
  // For a cut in the middle of a loop: the ops run if the loop does nothing else.
  kRunIfAlone,
  kRun,
};

// How far submitted work has come. Each level includes the ones before it.
enum class Progress : uint8_t {
  // The work is accepted. Only a long backlog delays this.
  kQueued,
  // The work is launched, or is compiled and will be launched when the device gets to it.
  kUnderway,
  // Every result has a buffer or a fault. The device may still be filling the buffers.
  kLaunched,
  // The device has finished, so every fault is known.
  kFinished,
};

// Selects some of the work that has been submitted to a device.
struct Work {
  static Work UpTo(Ticket ticket) { return {.last = ticket}; }
  static Work All() { return UpTo(latest_ticket); }
  static Work OfThread(ThreadId thread) { return {.last = latest_ticket, .thread = thread}; }
  static Work Of(Ticket ticket) { return {.first = ticket, .last = ticket}; }

  bool Includes(Ticket ticket, ThreadId owner) const {
    return first <= ticket && ticket <= last && thread.value_or(owner) == owner;
  }

  Ticket first = kNoTicket;
  Ticket last = kNoTicket;
  std::optional<ThreadId> thread;
};

// One end of a transfer: a row-major array in the host's memory.
struct HostArray {
  void* data;
  // With an owner, which keeps `data` valid, the transfer may go on after the call has returned.
  std::shared_ptr<const void> owner;
};

// Takes a device's recordings and transfers. The executor runs them. Within `torch.tpu.plan`, the
// planner takes its place and only lists them.
//
// Call every method with the device's lock held. Those that wait release the lock meanwhile.
class Runner {
 public:
  virtual ~Runner() = default;

  // Only accepts the recording, and does not release the lock. `Await` sets the work going.
  virtual void Submit(Recording recording, Discarded discarded) = 0;
  // Throws no fault. Ctrl-C ends the wait and loses nothing.
  virtual void Await(const Work& work, Progress progress) = 0;
  // An array gets another ticket if the ranks disagree on its recording.
  void AwaitProducer(const Data& data, Progress progress) {
    Ticket ticket = kNoTicket;
    do {
      ticket = data.ticket();
      Await(Work::Of(ticket), progress);
    } while (ticket != data.ticket());
  }
  virtual bool HasFinished(const Work& work) = 0;
  // Whether faults may yet come from checks on the device, or from a program's first run.
  virtual bool AwaitsOutcome(const Work& work) const = 0;

  virtual DataRef Upload(const Type& type, const Sharding& sharding, const HostArray& host) = 0;
  // Returns the fault that keeps this thread from reading the array, or null. The array must not
  // be on a tape. With an owner of the host's memory, a fault may come later instead.
  virtual FaultRef Download(const DataRef& data, const HostArray& host) = 0;
  // Returns a copy of an array that has been launched on another device.
  virtual DataRef Receive(const Data& data) = 0;
  // Returns the same bytes as an array of another type, given an array that was uploaded.
  virtual DataRef Retype(const DataRef& data, const Type& type) = 0;

  virtual std::string DeviceName() const = 0;
  // `allocated_bytes` are those of the device's live storages.
  virtual MemoryInfo Memory(int64_t allocated_bytes) const = 0;
  // Whether the cuts within a small step may be put off, to make one program of the step.
  virtual bool JoinsSteps() const = 0;
  // The size of the device's memory. Unlike `Memory`, it is quick.
  virtual int64_t MemoryBytes() const = 0;
  // A larger tensor raises an out-of-memory error as soon as it is allocated.
  virtual int64_t LargestTensorBytes() const = 0;
};

}  // namespace torch_tpu::tape
