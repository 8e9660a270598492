#include "execute/flush.h"

#include <algorithm>
#include <numeric>
#include <set>

#include "execute/discarded.h"
#include "tape/step_joiner.h"

namespace torch_tpu::execute {

Flush::Flush(Shared& shared, Recording recording, Discarded discarded)
    : shared_(shared),
      values_(std::move(recording), shared.faults),
      recovery_(shared, values_),
      discarded_(discarded),
      has_checks_(values_.recording.HasChecksOnDevice()) {
  if (values_.recording.collectives == 0) return;
  exact_nodes_ = values_.recording.nodes;
  exact_operands_ = values_.recording.operands;
}

Obstacle Flush::Advance() {
  while (stage_ != Stage::kDone) {
    if (shared_.queue.retired() < waits_until_) return Obstacle::kDevice;
    try {
      if (Obstacle obstacle = RunStage(); obstacle != Obstacle::kNone) return obstacle;
    } catch (const std::exception&) {
      if (stage_ == Stage::kDone) throw;
      recovery_.BlameAllFrom(next_ == 0 ? 0 : pieces_[next_ - 1].end);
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
    case Stage::kVote:      return Vote();
    case Stage::kRun:       return Run();
    case Stage::kFinish:    Finish(); break;
    case Stage::kDone:      break;
  }
  // clang-format on
  return Obstacle::kNone;
}

void Flush::Prepare() {
  Recording& recording = values_.recording;
  Liveness& liveness = values_.liveness;
  ++shared_.running_flushes;
  liveness.Start(recording);
  // A whole step donates the weights, so it must not be the program that runs out of memory.
  constexpr int kRoomPerStep = 8;
  if (!recording.ends_if_apart.empty() &&
      shared_.memory.RoughlyFreeBytes() < kRoomPerStep * BytesOf(recording)) {
    recording.ends = recording.ends_if_apart;
  }
  if (has_checks_) {
    values_.outcomes.SetGated(shared_.gates.Add(recording, liveness));
    liveness.Update(recording);
  }

  discarded_rounds_ = FindDiscardedRounds(recording, liveness, discarded_);
  if (!discarded_rounds_.empty()) {
    std::set<int> ends(recording.ends.begin(), recording.ends.end());
    for (int round : discarded_rounds_) {
      for (int slot : recording.nodes[round].results()) liveness.Keep(slot);
      ends.insert({round + 1, recording.node_count()});
    }
    recording.ends.assign(ends.begin(), ends.end());
    liveness.Update(recording);
  }
  DivideIntoPieces(recording.ends);
  stage_ = Stage::kLookUp;
}

void Flush::LookUp() {
  const Recording& recording = values_.recording;
  bool is_timing_loop = pieces_.size() > 1 && !discarded_rounds_.empty();
  if (!padding_policy::Padder::IsNeeded(recording) && (ArePiecesKnown() || is_timing_loop)) {
    return FinishPieces();
  }
  step_ = nullptr;
  padding_choice_ = shared_.padder.Choose(recording, values_.liveness, pieces_);
  stage_ = padding_choice_.empty() ? Stage::kSplit : Stage::kPadInputs;
}

Obstacle Flush::PadInputs() {
  if (!input_padding_) {
    input_padding_.emplace(shared_.padder, values_.recording, values_.liveness, padding_choice_);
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
  buckets_ = shared_.padder.Pad(values_.recording, padding_choice_);
  values_.liveness.Update(values_.recording);
  DivideIntoPieces(values_.recording.ends);
  stage_ = Stage::kSplit;
  if (ArePiecesKnown()) FinishPieces();
}

void Flush::Split() {
  step_ = nullptr;
  // The splitter follows this rank's history, which the other ranks do not share.
  if (pieces_.size() == 1 && !pieces_[0].collective) {
    DivideIntoPieces(shared_.splitter.Split(values_.recording, buckets_));
  }
  FinishPieces();
}

void Flush::FinishPieces() {
  stage_ = values_.recording.collectives > 0 ? Stage::kVote : Stage::kRun;
}

Obstacle Flush::Vote() {
  const Recording& recording = values_.recording;
  step_ = nullptr;
  if (!proposal_) {
    auto is_spoiled = [&](const DataRef& data) {
      return data->FaultFor(recording.thread) != nullptr;
    };
    if (std::ranges::any_of(recording.slots, is_spoiled) ||
        shared_.faults.StopperOf(recording.thread)) {
      return Obstacle::kDisagreement;
    }
    proposal_ = std::make_unique<Proposal>(shared_, values_, pieces_);
  }
  Obstacle obstacle = proposal_->Advance();
  if (obstacle == Obstacle::kCompiler && !std::exchange(has_compiled_ahead_, true)) {
    CompileAhead(pieces_, values_.liveness);
  }
  if (obstacle == Obstacle::kNone) stage_ = Stage::kRun;
  return obstacle;
}

Recording Flush::TakeRecording(std::vector<DataRef>& live) && {
  --shared_.running_flushes;
  Recording& recording = values_.recording;
  recording.nodes = std::move(exact_nodes_);
  recording.operands = std::move(exact_operands_);
  for (const Node& node : recording.nodes) {
    for (int slot : node.results()) {
      recording.slots[slot]->SetPadding(nullptr);
      if (values_.liveness.Outlasts(slot)) live.push_back(recording.slots[slot]);
    }
  }
  return std::move(recording);
}

Obstacle Flush::Run() {
  if (!step_ || step_->is_stale()) NewStep();
  if (step_->piece().collective && !step_->is_launched()) {
    proposal_->Require(step_->piece(), step_->demand());
  }
  try {
    if (!step_->is_launched() && recovery_.HasUnretiredFailure(step_->piece())) {
      return Obstacle::kDevice;
    }
    Obstacle obstacle = step_->Advance(proposal_.get());
    if (obstacle == Obstacle::kCompiler && !std::exchange(has_compiled_ahead_, true)) {
      CompileAhead(std::span(pieces_).subspan(next_ + 1), values_.liveness);
    }
    if (obstacle != Obstacle::kNone) return obstacle;
    EndPiece();
  } catch (const cache::CompilationForbidden&) {
    // The halves of the piece would have to compile too.
    throw;
  } catch (const c10::Error& error) {
    Recover(error);
  }
  if (next_ == pieces_.size()) stage_ = Stage::kFinish;
  return Obstacle::kNone;
}

void Flush::Finish() {
  stage_ = Stage::kDone;
  --shared_.running_flushes;
  if (proposal_) proposal_->End();
  values_.outcomes.UndoUpdates();
  recovery_.Warn();
}

void Flush::DivideIntoPieces(const std::vector<int>& ends) {
  pieces_ = PiecesOf(values_.recording, ends);
  if (!IsOnMesh()) return;
  pieces_ = shared_.partitioner.FitToChips(values_.recording, values_.liveness, std::move(pieces_),
                                           shared_.memory.total_bytes() / mesh().size());
}

void Flush::NewStep() {
  step_ = nullptr;
  recovery_.LoseFailedInputs(pieces_[next_]);
  step_ = std::make_unique<Step>(shared_, values_, pieces_[next_]);
}

bool Flush::ArePiecesKnown() {
  if (pieces_.size() == 1) {
    NewStep();
    return !step_->needs_compiling();
  }
  has_new_pieces_ = std::ranges::any_of(pieces_, [&](const Piece& piece) {
    return !shared_.programs.Knows(piece) && !Demand::Of(piece, values_.liveness).IsEmpty();
  });
  return !has_new_pieces_;
}

void Flush::CompileAhead(std::span<const Piece> pieces, const Liveness& liveness) {
  for (const Piece& piece : pieces) {
    Demand demand = Demand::Of(piece, liveness);
    if (!demand.IsEmpty() && !Partitioner::CanPlace(values_.recording, piece)) return;
    shared_.partitioner.Place(values_.recording, piece, demand);
    Partitioner::Settle(values_.recording, piece, demand);
    CompilationRef compilation = shared_.programs.CompileAhead(values_.recording, piece, demand);
    if (compilation) compiling_ahead_.push_back(std::move(compilation));
  }
}

bool Flush::CompileWhileWaiting() {
  if (is_sure_to_be_exact_) return *is_sure_to_be_exact_;
  const Recording& recording = values_.recording;
  std::vector<Piece> pieces = PiecesOf(recording, recording.ends);
  is_sure_to_be_exact_ =
      !has_checks_ && recording.collectives == 0 && shared_.padder.StaysExact(recording, pieces);
  if (!*is_sure_to_be_exact_) return false;
  Liveness liveness = values_.liveness;
  liveness.Start(recording);
  CompileAhead(pieces, liveness);
  return true;
}

void Flush::Recover(const c10::Error& error) {
  using Remedy = Recovery::Remedy;
  Remedy remedy = recovery_.Treat(*step_, error);
  // The other ranks are counting on this very program, and on its being launched just once.
  bool can_retry =
      (remedy == Remedy::kRetry || remedy == Remedy::kRetryLater) && !step_->is_launched();
  if (step_->piece().collective && !can_retry) throw;
  if (remedy == Remedy::kGiveUp) return EndPiece();
  if (remedy == Remedy::kRetryLater) waits_until_ = shared_.queue.launched();
  step_ = nullptr;

  int begin = pieces_[next_].begin;
  int end = pieces_[next_].end;
  if (remedy == Remedy::kHalve) {
    int middle = std::midpoint(begin, end);
    pieces_.emplace(pieces_.begin() + static_cast<ptrdiff_t>(next_) + 1, values_.recording, middle,
                    end);
    end = middle;
  }
  // The remedy may also have replaced a node.
  pieces_[next_] = Piece(values_.recording, begin, end);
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
  // An optimizer donates the weights only after the pieces that compute its gradients have ended.
  bool has_optimizer = values_.recording.nodes.back().phase == Phase::kOptimizer;
  if (has_optimizer && piece.nodes[0].phase != Phase::kOptimizer)
    values_.earlier_executions.reset();
  step_ = nullptr;
  ++next_;
}

const CompilationRef& Flush::compilation() const {
  if (stage_ == Stage::kVote) return proposal_->compilation();
  return input_flush_ ? input_flush_->compilation() : step_->compilation();
}

}  // namespace torch_tpu::execute
