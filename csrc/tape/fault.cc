#include "tape/fault.h"

#include <utility>

namespace torch_tpu::tape {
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
                       c10::NotImplementedError, c10::DistBackendError, c10::Error>(error, message);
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

void Fault::Cover(const FaultRef& other) {
  if (other.get() == this || other->thread != thread || other->is_reported) return;
  if (covers.empty() || covers.back().lock() != other) covers.push_back(other);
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
  auto fault = std::make_shared<Fault>(std::move(error), thread);
  fault->is_reported = thread == kNoThread;
  return unreported_.emplace_back(std::move(fault));
}

std::vector<FaultRef> Faults::Unreported() {
  std::erase_if(unreported_, std::mem_fn(&Fault::is_reported));
  return unreported_;
}

FaultRef Faults::Find(c10::function_ref<bool(const Fault&)> fits) const {
  for (const FaultRef& fault : unreported_) {
    if (!fault->is_reported && fits(*fault)) return fault;
  }
  return nullptr;
}

FaultRef Faults::FirstOf(ThreadId thread) const {
  return Find([&](const Fault& fault) { return fault.thread == thread; });
}

FaultRef Faults::StopperOf(ThreadId thread) const {
  return Find([&](const Fault& fault) { return fault.stops_training && fault.thread == thread; });
}

FaultRef Faults::SpoilerOfCopy(std::optional<ThreadId> thread) const {
  return Find([&](const Fault& fault) {
    return fault.spoils_copy && thread.value_or(fault.thread) == fault.thread;
  });
}

void Faults::RaiseIfTrainingStops(ThreadId thread) {
  FaultRef first = StopperOf(thread);
  if (!first) return;
  // One exception ends the step, however many of its ops were at fault.
  while (FaultRef fault = StopperOf(thread)) fault->MarkReported();
  std::rethrow_exception(first->error);
}

}  // namespace torch_tpu::tape
