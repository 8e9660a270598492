#include "execute/transfers.h"

#include <algorithm>

namespace torch_tpu::execute {

void Transfers::AddUpload(pjrt::Event done, HostArray host, int64_t bytes) {
  done.TryOnReady([this] { background_.NoteProgress(); });
  transfers_.push_back(std::make_shared<Transfer>(Transfer{.ticket = NewTicket(),
                                                           .thread = CurrentThread(),
                                                           .host = std::move(host),
                                                           .bytes = bytes,
                                                           .done = std::move(done)}));
}

void Transfers::AddDownload(DataRef data, HostArray host) {
  int64_t bytes = data->type().bytes();
  transfers_.push_back(std::make_shared<Transfer>(NewTicket(), CurrentThread(), std::move(host),
                                                  bytes, std::move(data)));
  if (Advance(*transfers_.back())) transfers_.pop_back();
}

void Transfers::Poll() {
  if (transfers_.empty()) return;
  shared_.queue.Retire();
  transfers_.remove_if([&](const TransferRef& transfer) { return Advance(*transfer); });
}

bool Transfers::Advance(Transfer& transfer) {
  if (!transfer.done) {
    Work producer = Work::Of(transfer.source->ticket());
    if (scheduler_.Has(producer) || shared_.queue.Has(producer)) return false;
    Start(transfer);
    if (!transfer.done) return true;
  }
  if (!transfer.outcome) {
    if (!transfer.done->IsKnownReady()) return false;
    transfer.outcome = transfer.done->AwaitOutcome();
  }
  // A failed upload leaves its error in the buffer, where a program or a read finds it.
  if (transfer.source && *transfer.outcome) {
    Fail(transfer, *transfer.outcome);
  } else if (transfer.padding) {
    padding::CropOnHost(*transfer.padding, transfer.padded.data(), transfer.host.data);
  }
  shared_.queue.timers().NoteEnd(transfer.ticket, Clock::now());
  return true;
}

void Transfers::Start(Transfer& download) {
  const Data& source = *download.source;
  if (FaultRef fault = source.FaultFor(download.thread)) return Fail(download, fault->error);
  download.padding = source.padding();
  if (download.padding) download.padded.resize(source.buffer_type().bytes());
  void* target = download.padding ? download.padded.data() : download.host.data;
  try {
    download.done = source.buffer()->StartDownload(source.buffer_type(), target);
    download.done->TryOnReady([this] { background_.NoteProgress(); });
  } catch (const c10::Error&) {
    Fail(download, std::current_exception());
  }
}

void Transfers::Fail(const Transfer& download, const std::exception_ptr& error) {
  FaultRef fault = shared_.faults.Add(error, download.thread);
  fault->spoils_copy = true;
  // One exception tells of both the failed op and the copy of its result.
  if (FaultRef cause = download.source->FaultFor(download.thread)) {
    fault->Cover(cause);
    cause->Cover(fault);
  }
}

void Transfers::AwaitAll(c10::function_ref<bool(const Transfer&)> is_wanted) {
  Ticket last = latest_ticket;
  for (;;) {
    Poll();
    auto found = std::ranges::find_if(
        transfers_, [&](const TransferRef& one) { return one->ticket <= last && is_wanted(*one); });
    if (found == transfers_.end()) return;
    // Another thread may remove the transfer from the list while this one waits.
    TransferRef transfer = *found;  // NOLINT(performance-unnecessary-copy-initialization)
    if (std::optional<pjrt::Event> done = transfer->done) {
      std::exception_ptr error;
      mutex_.Released([&] { error = done->AwaitOutcome(); });
      transfer->outcome = error;
    } else {
      scheduler_.Await(Work::Of(transfer->source->ticket()), Progress::kFinished);
    }
  }
}

void Transfers::Await(const Work& work) {
  AwaitAll([&](const Transfer& one) { return work.Includes(one.ticket, one.thread); });
}

void Transfers::AwaitDownloadsOf(ThreadId thread) {
  AwaitAll([&](const Transfer& one) { return one.source && one.thread == thread; });
}

void Transfers::AwaitHostMemory(std::span<const char> memory, bool writes) {
  AwaitAll([&](const Transfer& one) {
    const auto* begin = static_cast<const char*>(one.host.data);
    bool overlaps = begin < memory.data() + memory.size() && memory.data() < begin + one.bytes;
    return overlaps && (writes || one.source);
  });
}

bool Transfers::Has(const Work& work) const {
  return std::ranges::any_of(
      transfers_, [&](const TransferRef& one) { return work.Includes(one->ticket, one->thread); });
}

}  // namespace torch_tpu::execute
