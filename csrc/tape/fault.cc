#include "tape/fault.h"

#include <atomic>
#include <utility>

namespace torch_tpu::graph {
namespace {

template <typename Kind, typename... Others>
std::exception_ptr FirstThatFits(const c10::Error& error, const std::string& message) {
  if constexpr (sizeof...(Others) > 0) {
    if (!dynamic_cast<const Kind*>(&error)) return FirstThatFits<Others...>(error, message);
  }
  return std::make_exception_ptr(Kind(message));
}

}  // namespace

std::exception_ptr Reworded(const c10::Error& error, const std::string& message) {
  return FirstThatFits<c10::OutOfMemoryError, c10::IndexError, c10::LinAlgError,
                       c10::NotImplementedError, c10::Error>(error, message);
}

ThreadId CurrentThread() {
  static std::atomic<ThreadId> last = 0;
  thread_local ThreadId id = ++last;
  return id;
}

std::string Fault::Message() const {
  try {
    std::rethrow_exception(error);
  } catch (const c10::Error& cause) {
    return cause.msg();
  } catch (const std::exception& cause) {
    return cause.what();
  }
}

void Fault::MarkReported() {
  is_reported = true;
  for (const std::weak_ptr<Fault>& other : std::exchange(covers, {})) {
    if (FaultRef fault = other.lock()) fault->MarkReported();
  }
}

void Fault::Raise() {
  bool is_new = !is_reported;
  MarkReported();
  if (is_new) std::rethrow_exception(error);

  try {
    std::rethrow_exception(error);
  } catch (const c10::Error& cause) {
    std::rethrow_exception(Reworded(cause, "this tensor has lost its value: " + cause.msg()));
  }
}

FaultRef Faults::Add(std::exception_ptr error, ThreadId thread) {
  std::erase_if(unreported_, std::mem_fn(&Fault::is_reported));
  return unreported_.emplace_back(std::make_shared<Fault>(std::move(error), thread));
}

std::vector<FaultRef> Faults::Unreported() {
  std::erase_if(unreported_, std::mem_fn(&Fault::is_reported));
  return unreported_;
}

FaultRef Faults::StopperOf(ThreadId thread) const {
  for (const FaultRef& fault : unreported_) {
    if (fault->stops_training && !fault->is_reported && fault->thread == thread) return fault;
  }
  return nullptr;
}

void Faults::RaiseAny() {
  for (const FaultRef& fault : Unreported()) {
    if (fault->thread == CurrentThread()) fault->Raise();
  }
}

void Faults::RaiseIfTrainingStops() {
  FaultRef first = StopperOf(CurrentThread());
  if (!first) return;
  // One exception ends the step, however many of its ops were at fault.
  while (FaultRef fault = StopperOf(CurrentThread())) fault->MarkReported();
  std::rethrow_exception(first->error);
}

}  // namespace torch_tpu::graph
