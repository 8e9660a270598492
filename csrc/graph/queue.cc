#include "graph/queue.h"

#include <algorithm>
#include <utility>

#include "base/settings.h"
#include "graph/memory.h"
#include "pjrt/client.h"

namespace torch_tpu::graph {
namespace {

// Enough to keep the device busy while the host records, and few enough to bound memory.
constexpr size_t kMaxInFlight = 2;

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
  auto [results, done] = executable.Execute(pjrt::client().devices().at(device_), arguments, kept);
  BufferBytes(device_).Touch(BufferBytes(device_).current() + needed);

  Execution execution{.checkers = std::move(checkers), .done = std::move(done)};
  if (!execution.checkers.empty()) {
    // Asking for them now saves a round trip to the device at the next read.
    Dims& pairs = execution.pairs;
    for (const KernelRef& kernel : execution.checkers) {
      pairs.resize(pairs.size() + 2 * kernel->checks.size());
    }
    execution.checked = std::move(results.back());
    results.pop_back();
    execution.done = execution.checked->Download({{std::ssize(pairs)}, DType::Long}, pairs.data());
  }
  in_flight_.push_back(std::move(execution));
  return std::move(results);
}

void Queue::LimitLatest(std::chrono::milliseconds timeout, std::string message) {
  in_flight_.back().deadline = std::chrono::steady_clock::now() + timeout;
  in_flight_.back().if_late = std::move(message);
}

void Queue::WaitIfLimited() {
  if (std::ranges::any_of(in_flight_, [](const Execution& e) { return e.deadline.has_value(); }))
    Wait();
}

bool Queue::IsIdle() const {
  return std::ranges::all_of(in_flight_, &pjrt::Event::IsReady, &Execution::done);
}

void Queue::Wait(size_t limit) {
  for (; in_flight_.size() > limit; in_flight_.pop_front()) {
    const Execution& oldest = in_flight_.front();
    TORCH_CHECK_WITH(DistBackendError, !oldest.deadline || oldest.done.IsReadyBy(*oldest.deadline),
                     oldest.if_late);
    try {
      oldest.done.Await();
      Verify(oldest.checkers, oldest.pairs);
    } catch (const c10::Error&) {
      if (!pending_error_) pending_error_ = std::current_exception();
    }
  }
}

void Queue::RaisePendingError() {
  if (pending_error_) std::rethrow_exception(std::exchange(pending_error_, nullptr));
}

}  // namespace torch_tpu::graph
