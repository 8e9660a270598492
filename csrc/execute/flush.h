#pragma once

#include "execute/recovery.h"
#include "execute/task.h"
#include "padding_policy/inputs.h"

namespace torch_tpu::execute {

// Takes one recording from its cut to the device, through the stages below. In the end, every
// result that a tensor still holds has a buffer or a fault.
class Flush final : public Task {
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
    // Asks the other ranks whether they have the same programs with collectives.
    kVote,
    // Runs the pieces one after another, and recovers from their failures.
    kRun,
    // Undoes the updates that faults have stopped, and warns of slow paths.
    kFinish,
    kDone,
  };

  Flush(Shared& shared, Recording recording, Discarded discarded);

  Obstacle Advance() override;
  const CompilationRef& compilation() const override;
  bool CompileWhileWaiting() override;
  bool awaits_outcome() const override {
    return has_checks_ || has_new_pieces_ || (step_ && step_->is_launched());
  }
  const Recording& recording() const override { return values_.recording; }

  // After a disagreement: returns the recording as it was cut. Its slots are all that keeps the
  // arrays alive that no tensor had then. `live` gets the others.
  Recording TakeRecording(std::vector<DataRef>& live) &&;

 private:
  Obstacle RunStage();
  void Prepare();
  void LookUp();
  Obstacle PadInputs();
  void PadOps();
  void Split();
  Obstacle Vote();
  // Goes on to the vote, if one is needed, and otherwise to running the pieces.
  void FinishPieces();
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

  padding_policy::Choice padding_choice_;
  std::optional<padding_policy::InputPadding> input_padding_;
  // Runs the ops that pad or crop inputs on the device.
  std::unique_ptr<Flush> input_flush_;
  Hash buckets_;

  // For a recording with collectives: its ops from before any padding.
  std::vector<Node> exact_nodes_;
  std::vector<int> exact_operands_;
  std::unique_ptr<Proposal> proposal_;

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
