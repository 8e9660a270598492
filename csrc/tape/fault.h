#pragma once

#include <c10/util/Exception.h>

#include <cstdint>
#include <exception>
#include <memory>
#include <optional>
#include <vector>

namespace torch_tpu::graph {

// Unlike a std::thread::id, this is never given to a second thread.
using ThreadId = uint32_t;
ThreadId CurrentThread();

// An error of the same type, as far as Python tells the types apart, with another message.
std::exception_ptr Reworded(const c10::Error& error, const std::string& message);

// An error that was found after its op had returned. The values that follow from that op share it.
// The tape's lock guards it.
struct Fault {
  std::exception_ptr error;
  // The thread that called the op.
  ThreadId thread;
  // It has reached a backward pass or an optimizer's step, which raises it without any read.
  bool stops_training = false;
  bool is_reported = false;
  // Other faults that reporting this one covers, because they have spoiled the same values.
  std::vector<std::weak_ptr<Fault>> covers;
  // For a check that has failed, the value that it found.
  std::optional<int64_t> offender;

  std::string Message() const;
  void MarkReported();
  [[noreturn]] void Raise();
};
using FaultRef = std::shared_ptr<Fault>;

// The faults of one device that no exception has told the program of.
class Faults {
 public:
  FaultRef Add(std::exception_ptr error, ThreadId thread);

  std::vector<FaultRef> Unreported();
  // The first fault that stops this thread's training, or null.
  FaultRef StopperOf(ThreadId thread) const;

  // Both throw the first such fault of the calling thread, if it has one.
  void RaiseAny();
  void RaiseIfTrainingStops();

 private:
  std::vector<FaultRef> unreported_;
};

}  // namespace torch_tpu::graph
