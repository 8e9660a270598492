#pragma once

#include <list>

#include "execute/scheduler.h"

namespace torch_tpu::execute {

// The non-blocking copies between one device and pinned memory that have yet to end.
class Transfers {
 public:
  Transfers(Shared& shared, Scheduler& scheduler, DeviceMutex& mutex, Background& background)
      : shared_(shared), scheduler_(scheduler), mutex_(mutex), background_(background) {}

  void AddUpload(pjrt::Event done, HostArray host, int64_t bytes);
  // The download starts once the array has been computed.
  void AddDownload(DataRef data, HostArray host);

  // Starts the downloads that can start, and removes the transfers that have ended.
  void Poll();
  // Each `Await` method releases the device's lock while it waits.
  void Await(const Work& work);
  void AwaitDownloadsOf(ThreadId thread);
  // Waits until the host's memory is safe to read or, if `writes`, to write.
  void AwaitHostMemory(std::span<const char> memory, bool writes);

  bool IsEmpty() const { return transfers_.empty(); }
  bool Has(const Work& work) const;

 private:
  struct Transfer {
    Ticket ticket;
    ThreadId thread;
    HostArray host;
    int64_t bytes;
    // The array that is downloaded. It is null for an upload.
    DataRef source;
    // A padded array arrives here first.
    PaddingRef padding;
    std::vector<char> padded;
    // Set once the plugin has been given the transfer.
    std::optional<pjrt::Event> done;
    // Set once the transfer has been seen to end. It holds null after a success.
    std::optional<std::exception_ptr> outcome;
  };
  using TransferRef = std::shared_ptr<Transfer>;

  void AwaitAll(c10::function_ref<bool(const Transfer&)> is_wanted);
  void Start(Transfer& download);
  // Returns whether the transfer is over.
  bool Advance(Transfer& transfer);
  void Fail(const Transfer& download, const std::exception_ptr& error);

  Shared& shared_;
  Scheduler& scheduler_;
  DeviceMutex& mutex_;
  Background& background_;
  std::list<TransferRef> transfers_;
};

}  // namespace torch_tpu::execute
