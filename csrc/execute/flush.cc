#include "execute/flush.h"

#include <algorithm>

#include "execute/discarded.h"

namespace torch_tpu::execute {

Flush::Flush(Shared& shared, Recording recording, Discarded discarded)
    : shared_(shared),
      values_(std::move(recording), shared.faults),
      recovery_(shared, values_),
      discarded_(discarded),
      has_checks_(values_.recording.HasChecksOnDevice()) {}

Obstacle Flush::Advance() {
  while (stage_ != Stage::kDone) {
    if (shared_.queue.retired() < waits_until_) return Obstacle::kDevice;
    try {
      if (Obstacle obstacle = RunStage(); obstacle != Obstacle::kNone) return obstacle;
    } catch (const std::exception&) {
      if (stage_ == Stage::kDone) throw;
      recovery_.BlameAllFrom(begin_);
      stage_ = Stage::kFinish;
    }
  }
  return Obstacle::kNone;
}

Obstacle Flush::RunStage() {
  // clang-format off
  switch (stage_) {
    case Stage::kPrepare:   Prepare(); break;
    case Stage::kLookUp:    LookUp(); break;
    case Stage::kPadInputs: return PadInputs();
    case Stage::kPadOps:    PadOps(); break;
    case Stage::kSplit:     Split(); break;
    case Stage::kRun:       return Run();
    case Stage::kFinish:    Finish(); break;
    case Stage::kDone:      break;
  }
  // clang-format on
  return Obstacle::kNone;
}

void Flush::Prepare() {
  auto& [recording, liveness, outcomes] = values_;
  ++shared_.running_flushes;
  liveness.Start(recording);
  if (has_checks_) {
    outcomes.SetGated(shared_.gates.Add(recording, liveness));
    liveness.Update(recording);
  }

  discarded_rounds_ = FindDiscardedRounds(recording, liveness, discarded_);
  ends_ = {recording.node_count()};
  for (int round : std::views::reverse(discarded_rounds_)) {
    for (int slot : recording.nodes[round].results()) liveness.Keep(slot);
    if (round + 1 < recording.node_count()) ends_.push_back(round + 1);
  }
  if (!discarded_rounds_.empty()) liveness.Update(recording);
  stage_ = Stage::kLookUp;
}

void Flush::LookUp() {
  const Recording& recording = values_.recording;
  bool can_run_exact = !padding_policy::Padder::IsNeeded(recording);
  if (can_run_exact && (ends_.size() > 1 || TryWhole())) {
    stage_ = Stage::kRun;
    return;
  }
  Piece exact = step_ ? std::exchange(step_, nullptr)->TakePiece() : Piece(recording);
  dynamisms_ = shared_.padder.Choose(recording, values_.liveness, exact);
  stage_ = dynamisms_.empty() ? Stage::kSplit : Stage::kPadInputs;
}

Obstacle Flush::PadInputs() {
  if (!input_padding_) {
    input_padding_.emplace(shared_.padder, values_.recording, values_.liveness, dynamisms_);
    Recording ops = input_padding_->TakeOps();
    if (!ops.nodes.empty()) {
      input_flush_ = std::make_unique<Flush>(shared_, std::move(ops), Discarded::kSkipped);
      input_flush_->SkipToRun();
    }
  }
  if (input_flush_) {
    Obstacle obstacle = input_flush_->Advance();
    if (obstacle != Obstacle::kNone)
      return obstacle == Obstacle::kHeld ? Obstacle::kDevice : obstacle;
    input_flush_ = nullptr;
    // A copy may take the place of a good array only once it is known to be good too.
    waits_until_ = shared_.queue.launched();
    return Obstacle::kNone;
  }
  // Another flush may be counting on the padding that an input has now.
  input_padding_->Apply(values_.recording, /*may_replace=*/shared_.running_flushes == 1);
  input_padding_.reset();
  stage_ = Stage::kPadOps;
  return Obstacle::kNone;
}

void Flush::SkipToRun() {
  Prepare();
  stage_ = Stage::kRun;
}

void Flush::PadOps() {
  recovery_.RememberExactNodes();
  buckets_ = shared_.padder.Pad(values_.recording, dynamisms_);
  values_.liveness.Update(values_.recording);
  stage_ = ends_.size() > 1 || TryWhole() ? Stage::kRun : Stage::kSplit;
}

void Flush::Split() {
  step_ = nullptr;
  ends_ = shared_.splitter.Split(values_.recording, buckets_);
  std::ranges::reverse(ends_);
  stage_ = Stage::kRun;
}

Obstacle Flush::Run() {
  try {
    if (!step_ || step_->is_stale()) NewStep({values_.recording, begin_, ends_.back()});
    if (!step_->is_launched() && recovery_.HasUnretiredFailure(step_->piece())) {
      return Obstacle::kDevice;
    }
    if (Obstacle obstacle = step_->Advance(); obstacle != Obstacle::kNone) return obstacle;
    EndPiece();
  } catch (const c10::Error& error) {
    if (!step_) throw;
    Recover(error);
  }
  if (ends_.empty()) stage_ = Stage::kFinish;
  return Obstacle::kNone;
}

void Flush::Finish() {
  stage_ = Stage::kDone;
  --shared_.running_flushes;
  values_.outcomes.UndoUpdates();
  recovery_.Warn();
}

void Flush::NewStep(Piece piece) {
  step_ = nullptr;
  recovery_.LoseFailedInputs(piece);
  step_ = std::make_unique<Step>(shared_, values_, std::move(piece));
}

bool Flush::TryWhole() {
  NewStep(Piece(values_.recording));
  return !step_->needs_compiling();
}

void Flush::Recover(const c10::Error& error) {
  using Remedy = Recovery::Remedy;
  Remedy remedy = recovery_.Treat(*step_, error);
  if (remedy == Remedy::kGiveUp) return EndPiece();
  if (remedy == Remedy::kHalve) ends_.push_back(std::midpoint(begin_, ends_.back()));
  if (remedy == Remedy::kRetryLater) waits_until_ = shared_.queue.launched();
  step_ = nullptr;
}

void Flush::EndPiece() {
  const Piece& piece = step_->piece();
  for (int slot : piece.inputs) {
    if (!values_.liveness.IsNeededFrom(slot, piece.end)) values_[slot].DropBuffer();
  }
  if (std::ranges::binary_search(discarded_rounds_, piece.end - 1)) {
    for (int slot : piece.nodes.back().results()) {
      if (!values_.liveness.IsWanted(slot)) values_[slot].DropBuffer();
    }
  }
  begin_ = piece.end;
  ends_.pop_back();
  step_ = nullptr;
}

const std::shared_ptr<Compilation>& Flush::compilation() const {
  return input_flush_ ? input_flush_->compilation() : step_->compilation();
}

}  // namespace torch_tpu::execute
