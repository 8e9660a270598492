#include "execute/queue.h"

#include <algorithm>
#include <utility>

#include "base/activity.h"
#include "base/interpreter.h"

namespace torch_tpu::execute {
namespace {

// Two executions keep the device busy while the host records. A plugin allocates a program's memory
// at its launch, so there are more only while they take a small part of the device's memory.
constexpr size_t kAlwaysInFlight = 2;
constexpr int kInFlightPerMemory = 64;
// The CPU plugin blocks a launch when 32 executions are in flight.
constexpr size_t kMostInFlight = 30;

int64_t NeededBytes(const pjrt::Executable& executable, const Request& request) {
  return request.new_bytes + executable.temporary_bytes() * mesh().size();
}

}  // namespace

std::pair<std::vector<pjrt::Buffer>, ExecutionRef> Queue::Launch(const pjrt::Executable& executable,
                                                                 const Request& request) {
  memory_.Require(NeededBytes(executable, request));
  int64_t serial = timeline_.Begin();
  auto [results, done] = Execute(executable, request);
  Gauge& bytes = memory_.buffer_bytes();
  bytes.Touch(bytes.current() + NeededBytes(executable, request));

  auto execution =
      std::make_shared<Execution>(request.ticket, request.thread, std::move(done), serial);
  execution->bytes = NeededBytes(executable, request);
  if (request.verdicts > 0) {
    // Asking for the verdicts now saves a round trip to the device later.
    Dims& verdicts = execution->verdicts;
    verdicts.resize(int64_t{2} * request.verdicts);
    const pjrt::Buffer& buffer = execution->verdict_buffer.emplace(std::move(results.back()));
    results.pop_back();
    execution->done.Add(
        buffer.StartDownload({{std::ssize(verdicts)}, DType::Long}, verdicts.data()));
    execution->done.TryOnReady([this] { background_.NoteProgress(); });
  }
  in_flight_.push_back(execution);
  bytes_in_flight_ += execution->bytes;
  return {std::move(results), std::move(execution)};
}

pjrt::Executable::Launch Queue::Execute(const pjrt::Executable& executable,
                                        const Request& request) {
  auto on_end = [this, label = ExecutionLabel()] {
    timeline_.End(label);
    background_.NoteProgress();
  };
  auto end_now = c10::make_scope_exit(on_end);
  try {
    pjrt::Executable::Launch launch;
    auto execute = [&] { launch = executable.Execute(memory_.chips(), request.call); };
    // Only collectives have a launch id. A plugin may wait within the call for the other ranks,
    // which need the GIL if they are threads.
    if (request.call.launch_id != 0) {
      interpreter().without_gil(execute);
    } else {
      execute();
    }
    if (launch.done.TryOnReady(on_end)) end_now.release();
    return launch;
  } catch (const c10::OutOfMemoryError& error) {
    memory_.ThrowOutOfMemory(NeededBytes(executable, request), error.msg());
  }
}

void Queue::Retire() {
  for (; !in_flight_.empty(); in_flight_.pop_front(), ++retired_) {
    Execution& oldest = *in_flight_.front();
    if (!oldest.has_ended) {
      if (!oldest.done.IsKnownReady()) return;
      oldest.error = oldest.done.AwaitOutcome();
      oldest.has_ended = true;
    }
    if (!timers_.IsEmpty()) timers_.NoteEnd(oldest.ticket, timeline_.EndOf(oldest.serial));
    if (oldest.error) {
      ++failures_;
      SpoilOutputs(oldest);
      if (oldest.ballot) oldest.ballot->Abandon(Fault{oldest.error}.Message());
    } else {
      latest_failure_ = nullptr;
    }
    bytes_in_flight_ -= oldest.bytes;
    // A thread that still waits for the execution must not keep the previous values alive.
    oldest.outputs.clear();
  }
}

void Queue::AwaitOldest() {
  if (in_flight_.empty()) return;
  ExecutionRef oldest = in_flight_.front();
  std::exception_ptr error;
  mutex_.Released([&] {
    Span span("tpu::wait");
    while (oldest->ballot && !oldest->done.IsReadyBy(Clock::now() + 4 * kBetweenInterruptChecks)) {
      oldest->ballot->CheckLaunch(oldest->launched_at);
    }
    error = oldest->done.AwaitOutcome();
  });
  if (!std::exchange(oldest->has_ended, true)) oldest->error = error;
  Retire();
}

void Queue::Await(const Work& work) {
  while (Has(work)) AwaitOldest();
}

bool Queue::IsFull() const {
  if (in_flight_.size() < kAlwaysInFlight) return false;
  return in_flight_.size() >= kMostInFlight ||
         bytes_in_flight_ > memory_.total_bytes() / kInFlightPerMemory;
}

bool Queue::Has(const Work& work) const {
  return std::ranges::any_of(
      in_flight_, [&](const ExecutionRef& one) { return work.Includes(one->ticket, one->thread); });
}

bool Queue::HasDeadline() const {
  return std::ranges::any_of(in_flight_,
                             [](const ExecutionRef& one) { return one->ballot != nullptr; });
}

void Queue::CheckDeadline() const {
  if (in_flight_.empty() || !in_flight_.front()->ballot) return;
  in_flight_.front()->ballot->CheckLaunch(in_flight_.front()->launched_at);
}

void Queue::SpoilOutputs(const Execution& failed) {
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

}  // namespace torch_tpu::execute
