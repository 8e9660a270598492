#include "execute/queue.h"

#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <utility>

#include "base/activity.h"
#include "execute/memory.h"
#include "execute/timeline.h"
#include "pjrt/client.h"

namespace torch_tpu::graph {
namespace {

// Enough to keep the device busy while the host records, and few enough to bound memory.
constexpr size_t kMaxInFlight = 2;

pjrt::Executable::Launch Execute(int device, const pjrt::Executable& executable,
                                 const Request& request, int64_t needed_bytes) {
  try {
    return executable.Execute(pjrt::client().devices().at(device), request.arguments, request.kept);
  } catch (const c10::OutOfMemoryError& error) {
    ThrowOutOfMemory(device, needed_bytes, error.msg());
  }
}

pjrt::Executable::Launch TimedExecute(int device, const pjrt::Executable& executable,
                                      const Request& request, int64_t needed_bytes) {
  Span span("tpu::launch");
  std::function<void()> end = BeginExecution(device);
  auto end_now = c10::make_scope_exit(std::cref(end));
  pjrt::Executable::Launch launch = Execute(device, executable, request, needed_bytes);
  try {
    launch.done.OnReady(end);
    end_now.release();
  } catch (const c10::Error&) {  // NOLINT(bugprone-empty-catch): only its timing is lost.
  }
  return launch;
}

}  // namespace

void Queue::MakeRoom() { Wait(kMaxInFlight - 1); }

std::pair<std::vector<pjrt::Buffer>, std::shared_ptr<Launched>> Queue::Launch(
    const pjrt::Executable& executable, const Request& request) {
  int64_t needed = request.new_bytes + executable.temporary_bytes();
  RequireMemory(device_, needed);
  auto [results, done] = TimedExecute(device_, executable, request, needed);
  BufferBytes(device_).Touch(BufferBytes(device_).current() + needed);

  auto launched = std::make_shared<Launched>(std::move(done));
  if (request.verdicts > 0) {
    // Asking for the verdicts now saves a round trip to the device later.
    Dims& verdicts = launched->verdicts;
    verdicts.resize(int64_t{2} * request.verdicts);
    const pjrt::Buffer& buffer = launched->verdict_buffer.emplace(std::move(results.back()));
    results.pop_back();
    launched->done = buffer.StartDownload({{std::ssize(verdicts)}, DType::Long}, verdicts.data());
  }
  in_flight_.push_back(launched);
  return {std::move(results), std::move(launched)};
}

void Queue::WaitIfLimited() {
  auto has_deadline = [](const auto& launched) { return launched->deadline.has_value(); };
  if (std::ranges::any_of(in_flight_, has_deadline)) Wait();
}

bool Queue::IsIdle() const {
  return std::ranges::all_of(in_flight_, &pjrt::Event::IsReady, &Launched::done);
}

void Queue::Wait(size_t limit) {
  for (; in_flight_.size() > limit; in_flight_.pop_front()) {
    Launched& oldest = *in_flight_.front();
    Span span("tpu::wait");
    TORCH_CHECK_WITH(DistBackendError, !oldest.deadline || oldest.done.IsReadyBy(*oldest.deadline),
                     oldest.if_late);
    try {
      oldest.done.Await();
      latest_failure_ = nullptr;
    } catch (const c10::Error&) {
      ++failures_;
      oldest.error = std::current_exception();
      SpoilOutputs(oldest);
    }
  }
}

void Queue::SpoilOutputs(const Launched& failed) {
  if (failed.outputs.empty()) return;
  // An execution that was launched behind a failed one has most likely just inherited its error.
  FaultRef& fault = latest_failure_;
  if (!fault || fault->is_reported || fault->thread != failed.thread) {
    fault = faults_.Add(failed.error, failed.thread);
  }
  fault->stops_training |= failed.trains;
  for (const auto& [weak, before] : failed.outputs) {
    DataRef output = weak.lock();
    if (!output) continue;
    output->Lose(fault);
    if (before && before->buffer()) {
      output->MarkSkipped(fault);
      output->ShareContents(*before);
    }
  }
}

}  // namespace torch_tpu::graph
