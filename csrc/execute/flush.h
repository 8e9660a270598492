#pragma once

#include "execute/recovery.h"
#include "padding_policy/inputs.h"

namespace torch_tpu::execute {

// Takes one recording from its cut to the device, through the stages below. In the end, every
// result that a tensor still holds has a buffer or a fault.
class Flush {
 public:
  enum class Stage : uint8_t {
    // Adds gates to updates that follow from checks, and finds the rounds of a timing loop.
    kPrepare,
    // Looks for a known program, and otherwise asks whether to pad.
    kLookUp,
    // Gives the inputs the padding that the program will expect.
    kPadInputs,
    // Rewrites the ops for padded arrays.
    kPadOps,
    // Divides a recording that keeps missing the cache.
    kSplit,
    // Runs the pieces one after another, and recovers from their failures.
    kRun,
    // Undoes the updates that faults have stopped, and warns of slow paths.
    kFinish,
    kDone,
  };

  Flush(Shared& shared, Recording recording, Discarded discarded);

  // Goes as far as it can without waiting. The flush is done when this returns no obstacle.
  Obstacle Advance();

  // The compilation behind an obstacle of the kind `kCompiler`.
  const std::shared_ptr<Compilation>& compilation() const;
  // Whether faults may yet come from checks, or from a program's first run.
  bool awaits_outcome() const { return has_checks_ || (step_ && step_->is_launched()); }
  const Recording& recording() const { return values_.recording; }

 private:
  Obstacle RunStage();
  void Prepare();
  void LookUp();
  Obstacle PadInputs();
  void PadOps();
  void Split();
  Obstacle Run();
  void Finish();

  // For a recording that is padded already.
  void SkipToRun();
  void NewStep(Piece piece);
  // Returns whether the whole recording is a program that needs no compiling.
  bool TryWhole();
  void Recover(const c10::Error& error);
  // Frees what only the step's piece needed, and moves on to the next piece.
  void EndPiece();

  Shared& shared_;
  FlushValues values_;
  Recovery recovery_;
  Discarded discarded_;
  bool has_checks_;
  Stage stage_ = Stage::kPrepare;
  std::vector<int> discarded_rounds_;

  padding_policy::Dynamisms dynamisms_;
  std::optional<padding_policy::InputPadding> input_padding_;
  // Runs the ops that pad or crop inputs on the device.
  std::unique_ptr<Flush> input_flush_;
  Hash buckets_;

  // Where the next piece begins, and where the remaining pieces end, with the next one last.
  int begin_ = 0;
  std::vector<int> ends_;
  std::unique_ptr<Step> step_;
  // How many executions the queue has to have retired before the flush goes on.
  int64_t waits_until_ = 0;
};

}  // namespace torch_tpu::execute
