#pragma once

#include "execute/step.h"

namespace torch_tpu::execute {

// Decides how a flush goes on after a step has failed, so that only the op at fault and what
// follows from it are lost.
class Recovery {
 public:
  enum class Remedy : uint8_t {
    kRetry,
    // Try again once the executions in flight have ended, and have given back their memory.
    kRetryLater,
    kHalve,
    // The piece's one op has been given a fault.
    kGiveUp,
  };

  Recovery(Shared& shared, FlushValues& values) : shared_(shared), values_(values) {}

  // Call it just before the recording is padded. An op whose padded form fails then runs exact.
  void RememberExactNodes() { exact_nodes_ = values_.recording.nodes; }

  // PJRT fails every output of a program if any input holds an error. Marking such inputs as lost
  // spares the results that do not depend on them. Returns whether it has found any.
  bool LoseFailedInputs(const Piece& piece);
  // Whether an input holds an error that the queue has yet to turn into a fault.
  bool HasUnretiredFailure(const Piece& piece) const;

  // Call `Treat` and `BlameAllFrom` while the step's error is being handled.
  Remedy Treat(const Step& failed, const c10::Error& error);
  void BlameAllFrom(int node);

  // Warns if the recording did run, but only in parts or with exact shapes.
  void Warn() const;

 private:
  std::exception_ptr FailureIn(int slot) const;
  // `LoseDonatedInputs` and `Unpad` return whether they have changed anything.
  bool LoseDonatedInputs(const Step& step);
  bool Unpad(int index);

  Shared& shared_;
  FlushValues& values_;
  std::vector<Node> exact_nodes_;
  // The piece that has already waited for memory. Other threads may keep the device busy for ever.
  std::pair<int, int> has_waited_;
  std::optional<std::string> split_cause_;
  std::optional<std::string> unpadded_cause_;
  bool has_blamed_ = false;
};

}  // namespace torch_tpu::execute
