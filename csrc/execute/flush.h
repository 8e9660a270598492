#pragma once

#include "execute/discarded.h"
#include "execute/gates.h"
#include "execute/outcomes.h"
#include "execute/program_cache.h"
#include "execute/queue.h"
#include "padding_policy/padder.h"
#include "padding_policy/splitter.h"

namespace torch_tpu::graph {

// What the flushes of one device share.
struct ExecutorState {
  explicit ExecutorState(int device) : queue(device, faults), gates(device), padder(device) {}

  Faults faults;
  Queue queue;
  Gates gates;
  Padder padder;
  Splitter splitter;
  ProgramCache programs;
};

enum class Waiting : bool { kNo, kYes };

// The run of one recording, whole or in pieces. It gives a buffer or a fault to every slot that a
// tensor still holds. It has to wait for the device in two cases:
//
// - A piece that donates buffers is launched once the executions before it have ended. Otherwise a
//   failure in a backward pass would destroy the weights that the optimizer has donated.
// - A piece that makes checks, or whose program has never run, has to end before the next starts.
class Flush {
 public:
  Flush(ExecutorState& state, Recording recording, Discarded discarded);
  Flush(const Flush&) = delete;
  Flush& operator=(const Flush&) = delete;
  ~Flush();

  // Returns whether the flush is over. After false, or after Ctrl-C, call it again.
  bool Advance(Waiting waiting);
  bool waits_for_device() const { return waits_for_device_; }
  // Whether faults may yet come from checks, or from a program's first run.
  bool awaits_outcome() const { return recording_.checks_on_device || (step_ && step_->launched); }

 private:
  // The piece that runs next.
  struct Step {
    Piece piece;
    Demand demand;
    // The queue's count of failures when the demand was made.
    int64_t known_failures;
    // Empty until the program has been found or compiled.
    Compiled compiled;
    // Set while the flush waits for the piece to end.
    std::shared_ptr<const Launched> launched;
    std::vector<int> donated_slots;
  };

  void Prepare();
  void Divide();
  bool RunPieces(Waiting waiting);
  void Finish();

  // Makes the piece the next step, and returns whether that needs no compiling.
  bool NewStep(Piece piece);
  // Compiles the step if need be, and launches it unless it has to wait for the device.
  void TryLaunch();
  void Launch(std::vector<int64_t> kept_arguments);
  void Watch(Launched& launched);
  // Reads the outcome of a step that the flush has waited for.
  void Conclude();
  // Frees what only the step needed, and moves on to the next piece.
  void EndStep();

  void Salvage(c10::Error& error);
  // These four return whether they have changed anything.
  bool FreeMemory();
  bool LoseFailedInputs(const Piece& piece);
  bool LoseDonatedInputs(const Step& step);
  bool Unpad(int index);

  // The indices of the step's arguments that it could donate, but must keep.
  std::vector<int64_t> KeptArguments() const;
  Data& DataOf(int slot) const { return *recording_.slots[slot]; }

  ExecutorState& state_;
  Recording recording_;
  Discarded discarded_;
  Liveness liveness_;
  Outcomes outcomes_;
  std::vector<bool> is_gated_;
  // The nodes as they were before padding, if there was any.
  std::vector<Node> exact_nodes_;
  std::vector<int> discarded_rounds_;

  bool is_prepared_ = false;
  int begin_ = 0;
  // Where the remaining pieces end, with the next one last.
  std::vector<int> ends_;
  std::unique_ptr<Step> step_;
  bool waits_for_device_ = false;

  // Why the recording did not run as one program, or did not run padded.
  std::optional<std::string> split_cause_;
  std::optional<std::string> unpadded_cause_;
  bool has_blamed_ = false;
};

}  // namespace torch_tpu::graph
