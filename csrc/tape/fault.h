#pragma once

#include <c10/util/Exception.h>
#include <c10/util/FunctionRef.h>

#include <cstdint>
#include <exception>
#include <memory>
#include <optional>
#include <vector>

#include "tape/ticket.h"

namespace torch_tpu::tape {

// Returns an error that Python sees as the same exception class, but with another message.
std::exception_ptr Reworded(const c10::Error& error, const std::string& message);

// An error that was found after its op had returned. The values that follow from that op share it.
// The device's lock guards it.
struct Fault {
  std::exception_ptr error;
  // The thread that called the op.
  ThreadId thread;
  // The fault has reached a backward pass or an optimizer's step, which raises it with no read.
  bool stops_training = false;
  // The fault has kept a non-blocking copy from arriving, so waiting for the copy raises it.
  bool spoils_copy = false;
  bool is_reported = false;
  // Reporting this fault counts as reporting these too, because they spoiled the same values.
  std::vector<std::weak_ptr<Fault>> covers;
  // For a check that has failed, the value that it found.
  std::optional<int64_t> offender;

  std::string Message() const;
  void MarkReported();
  // Makes reporting this fault count as reporting `other` too, if both are of one thread.
  void Cover(const std::shared_ptr<Fault>& other);
  [[noreturn]] void Raise();
};
using FaultRef = std::shared_ptr<Fault>;

// The faults of one device that no exception has told the program of.
class Faults {
 public:
  FaultRef Add(std::exception_ptr error, ThreadId thread);

  std::vector<FaultRef> Unreported();
  // Each query returns the first fault that fits, or null.
  FaultRef FirstOf(ThreadId thread) const;
  FaultRef StopperOf(ThreadId thread) const;
  FaultRef SpoilerOfCopy(std::optional<ThreadId> thread) const;

  // Throws the first fault that stops the thread's training, if there is one.
  void RaiseIfTrainingStops(ThreadId thread);

 private:
  FaultRef Find(c10::function_ref<bool(const Fault&)> fits) const;

  std::vector<FaultRef> unreported_;
};

}  // namespace torch_tpu::tape
