#include "graph/queue.h"

#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <utility>

#include "base/activity.h"
#include "base/settings.h"
#include "graph/busy.h"
#include "graph/memory.h"
#include "pjrt/client.h"

namespace torch_tpu::graph {
namespace {

// Enough to keep the device busy while the host records, and few enough to bound memory.
constexpr size_t kMaxInFlight = 2;

pjrt::Executable::Launch TimedExecute(int device, const pjrt::Executable& executable,
                                      const std::vector<PJRT_Buffer*>& arguments,
                                      const std::vector<int64_t>& kept) {
  Span span("tpu::launch");
  std::function<void()> end = BeginExecution(device);
  auto end_now = c10::make_scope_exit(std::cref(end));
  pjrt::Executable::Launch launch =
      executable.Execute(pjrt::client().devices().at(device), arguments, kept);
  try {
    launch.done.OnReady(end);
    end_now.release();
  } catch (const c10::Error&) {  // NOLINT(bugprone-empty-catch): only its timing is lost.
  }
  return launch;
}

void Verify(const hlo::Check& check, int64_t least, int64_t greatest) {
  if (least >= check.low && greatest <= check.high) return;
  std::string message = check.message;
  if (size_t at = message.find("{}"); at != std::string::npos) {
    message.replace(at, 2, std::to_string(least < check.low ? least : greatest));
  }
  if (settings().mode != Mode::kBlocking) {
    message +=
        ". The device reports this at the next read; set TORCH_TPU_MODE=blocking to stop at the "
        "line that caused it.";
  }
  TORCH_CHECK_INDEX(check.raises != hlo::Check::Raises::kIndexError, message);
  TORCH_CHECK_LINALG(check.raises != hlo::Check::Raises::kLinAlgError, message);
  TORCH_CHECK(false, message);
}

void Verify(const std::vector<KernelRef>& checkers, const Dims& pairs) {
  auto pair = pairs.begin();
  for (const KernelRef& kernel : checkers) {
    for (const hlo::Check& check : kernel->checks) {
      Verify(check, pair[0], pair[1]);
      pair += 2;
    }
  }
}

}  // namespace

std::vector<pjrt::Buffer> Queue::Launch(const pjrt::Executable& executable,
                                        std::vector<KernelRef> checkers,
                                        const std::vector<PJRT_Buffer*>& arguments,
                                        const std::vector<int64_t>& kept, int64_t new_bytes) {
  Wait(kMaxInFlight - 1);
  int64_t needed = new_bytes + executable.temporary_bytes();
  if (!HasMemory(device_, needed)) {
    Wait();
    RequireMemory(device_, needed);
  }
  auto [results, done] = Execute(executable, arguments, kept, needed);
  BufferBytes(device_).Touch(BufferBytes(device_).current() + needed);

  Launched execution{.checkers = std::move(checkers), .done = std::move(done)};
  if (!execution.checkers.empty()) {
    // Asking for them now saves a round trip to the device at the next read.
    Dims& pairs = execution.pairs;
    for (const KernelRef& kernel : execution.checkers) {
      pairs.resize(pairs.size() + 2 * kernel->checks.size());
    }
    execution.checked = std::move(results.back());
    results.pop_back();
    execution.done =
        execution.checked->StartDownload({{std::ssize(pairs)}, DType::Long}, pairs.data());
  }
  in_flight_.push_back(std::move(execution));
  return std::move(results);
}

pjrt::Executable::Launch Queue::Execute(const pjrt::Executable& executable,
                                        const std::vector<PJRT_Buffer*>& arguments,
                                        const std::vector<int64_t>& kept, int64_t needed_bytes) {
  try {
    return TimedExecute(device_, executable, arguments, kept);
  } catch (const c10::OutOfMemoryError& error) {
    if (in_flight_.empty()) ThrowOutOfMemory(device_, needed_bytes, error.msg());
  }
  // Earlier executions give back their inputs and their scratch memory as they end.
  Wait();
  return Execute(executable, arguments, kept, needed_bytes);
}

void Queue::LimitLatest(std::chrono::milliseconds timeout, std::string message) {
  in_flight_.back().deadline = Clock::now() + timeout;
  in_flight_.back().if_late = std::move(message);
}

void Queue::WaitIfLimited() {
  if (std::ranges::any_of(in_flight_, [](const Launched& e) { return e.deadline.has_value(); }))
    Wait();
}

bool Queue::IsIdle() const {
  return std::ranges::all_of(in_flight_, &pjrt::Event::IsReady, &Launched::done);
}

void Queue::Wait(size_t limit) {
  for (; in_flight_.size() > limit; in_flight_.pop_front()) {
    const Launched& oldest = in_flight_.front();
    Span span("tpu::wait");
    TORCH_CHECK_WITH(DistBackendError, !oldest.deadline || oldest.done.IsReadyBy(*oldest.deadline),
                     oldest.if_late);
    bool has_run = false;
    try {
      oldest.done.Await();
      has_run = true;
      Verify(oldest.checkers, oldest.pairs);
    } catch (const c10::Error&) {
      has_failed_ |= !has_run;
      if (!pending_error_) pending_error_ = std::current_exception();
    }
  }
}

void Queue::RaisePendingError() {
  if (pending_error_) std::rethrow_exception(std::exchange(pending_error_, nullptr));
}

}  // namespace torch_tpu::graph
