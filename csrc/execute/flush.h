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
  const CompilationRef& compilation() const;
  // For a flush that has to wait for another one's compilation: starts its own compilations, if it
  // is sure to run with exact shapes. Returns whether it is.
  bool CompileWhileWaiting();
  // Whether faults may yet come from checks, or from a program's first run.
  bool awaits_outcome() const {
    return has_checks_ || has_new_pieces_ || (step_ && step_->is_launched());
  }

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
  void DivideIntoPieces(const std::vector<int>& ends);
  void NewStep();
  // Returns whether the pieces have their programs.
  bool ArePiecesKnown();
  // Starts the compilations of the pieces from this one on, which then run side by side.
  void CompileAhead(std::span<const Piece> pieces, const Liveness& liveness);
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

  std::vector<Piece> pieces_;
  // The index of the piece that `step_` runs.
  size_t next_ = 0;
  std::unique_ptr<Step> step_;
  bool has_new_pieces_ = false;
  std::vector<CompilationRef> compiling_ahead_;
  bool has_compiled_ahead_ = false;
  std::optional<bool> is_sure_to_be_exact_;
  // How many executions the queue has to have retired before the flush goes on.
  int64_t waits_until_ = 0;
};

}  // namespace torch_tpu::execute
