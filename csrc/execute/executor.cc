#include "execute/executor.h"

#include "pjrt/client.h"
#include "sharding/defaults.h"

namespace torch_tpu::execute {

Executor::Executor(int device, DeviceMutex& mutex)
    : mutex_(mutex),
      memory_(device),
      background_(mutex, [this] { return AdvanceInBackground(); }),
      queue_(device, mutex, memory_, faults_, background_),
      shared_{faults_, memory_, queue_, background_,
              std::bind_front(&Uploads::UploadPadded, &uploads_)},
      scheduler_(shared_, mutex),
      transfers_(shared_, scheduler_, mutex, background_),
      uploads_(mutex, memory_, transfers_) {}

void Executor::Submit(Recording recording, Discarded discarded) {
  scheduler_.Submit(std::move(recording), discarded);
}

void Executor::Await(const Work& work, Progress progress) {
  // After Ctrl-C too, the work goes on.
  auto leave = c10::make_scope_exit([&] { LeaveRestToBackground(); });
  scheduler_.Await(work, progress);
  if (progress == Progress::kFinished) transfers_.Await(work);
  background_.RepeatWarnings();
}

bool Executor::HasFinished(const Work& work) {
  bool has_run = scheduler_.Poll(work);
  transfers_.Poll();
  LeaveRestToBackground();
  return has_run && !transfers_.Has(work);
}

DataRef Executor::Upload(const Type& type, const Sharding& sharding, const HostArray& host) {
  DataRef data = uploads_.Upload(type, sharding, host);
  if (host.owner) LeaveRestToBackground();
  return data;
}

FaultRef Executor::Download(const DataRef& data, const HostArray& host) {
  if (host.owner) {
    if (data->is_lost() && !scheduler_.Has(Work::Of(data->ticket()))) {
      return data->FaultFor(CurrentThread());
    }
    transfers_.AddDownload(data, host);
    LeaveRestToBackground();
    return nullptr;
  }

  // A download that is queued behind its program saves a round trip, but cannot have a deadline.
  if (scheduler_.Has(Work::Of(data->ticket()))) AwaitProducer(*data, Progress::kLaunched);
  Work producer = Work::Of(data->ticket());
  if (queue_.HasDeadline()) Await(producer, Progress::kFinished);
  if (FaultRef fault = data->FaultFor(CurrentThread())) return fault;
  int64_t failures = queue_.failures();
  std::exception_ptr error;
  try {
    CopyToHost(*data, host.data);
  } catch (const c10::Error&) {
    error = std::current_exception();
  }

  Await(producer, Progress::kFinished);
  if (queue_.failures() > failures) {
    // The execution that has failed may have been this array's own.
    if (FaultRef fault = data->FaultFor(CurrentThread())) return fault;
    CopyToHost(*data, host.data);
  } else if (error) {
    std::rethrow_exception(error);
  }
  return nullptr;
}

void Executor::CopyToHost(const Data& data, void* host) {
  // Without the lock, another thread may give the array another buffer.
  BufferRef buffer = data.As<Data::Resident>()->buffer;
  PaddingRef padding = data.padding();
  mutex_.Released([&] {
    if (!padding) return buffer->get().Download(data.type(), host);
    std::vector<char> padded(padding->buffer_type.bytes());
    buffer->get().Download(padding->buffer_type, padded.data());
    padding::CropOnHost(*padding, padded.data(), host);
  });
}

DataRef Executor::Receive(const Data& data) {
  DataRef copy = Data::New(data.type());
  copy->SetPadding(data.padding());
  memory_.Require(copy->buffer_type().bytes());
  memory_.Attach(*copy, data.buffer()->CopyTo(memory_.chips()[0]));
  return copy;
}

DataRef Executor::Retype(const DataRef& data, const Type& type) {
  std::shared_ptr<const char[]> bytes = data->on_host.copy ? data->on_host.copy->bytes : nullptr;
  if (!bytes) {
    std::shared_ptr<char[]> downloaded(new char[type.bytes()]);
    if (FaultRef fault = Download(data, {downloaded.get()})) fault->Raise();
    bytes = std::move(downloaded);
  }
  DataRef retyped =
      Upload(type, sharding::DefaultFor(type.shape), {const_cast<char*>(bytes.get())});
  retyped->on_host.value = HostValue::OfUpload(type, bytes.get());
  return retyped;
}

std::string Executor::DeviceName() const {
  const pjrt::Client& client = pjrt::client();
  return client.platform() == "cpu" ? "XLA CPU plugin (not a TPU)"
                                    : client.Kind(memory_.chips()[0]);
}

std::shared_ptr<const Timer> Executor::StartTimer() {
  if (IsIdle() && scheduler_.IsEmpty()) queue_.timers().Forget();
  return queue_.timers().Start();
}

void Executor::Shutdown() {
  background_.Stop();
  queue_.Await(Work::All());
}

bool Executor::IsIdle() {
  queue_.Retire();
  transfers_.Poll();
  return queue_.IsEmpty() && transfers_.IsEmpty();
}

bool Executor::AdvanceInBackground() {
  bool has_flushes = scheduler_.AdvanceUnattended();
  transfers_.Poll();
  return has_flushes || !transfers_.IsEmpty();
}

void Executor::LeaveRestToBackground() {
  if (!scheduler_.IsEmpty() || !transfers_.IsEmpty()) background_.Wake();
}

}  // namespace torch_tpu::execute
