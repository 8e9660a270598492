#include "execute/flush.h"

#include <c10/util/ScopeExit.h>

#include <algorithm>

namespace torch_tpu::graph {

Flush::Flush(ExecutorState& state, Recording recording, Discarded discarded)
    : state_(state),
      recording_(std::move(recording)),
      discarded_(discarded),
      liveness_(recording_),
      outcomes_(recording_, liveness_, state.faults) {}

Flush::~Flush() {
  for (const DataRef& data : recording_.slots) data->is_in_flush = false;
}

bool Flush::Advance(Waiting waiting) {
  auto stay_pending = c10::make_scope_exit([&] {
    for (const DataRef& data : recording_.slots) data->is_in_flush = true;
  });
  try {
    if (!is_prepared_) Prepare();
    if (!RunPieces(waiting)) return false;
  } catch (const Interruption&) {
    throw;
  } catch (const c10::DistBackendError&) {
    throw;  // The device is stuck, through no fault of this recording.
  } catch (const std::exception&) {
    outcomes_.BlameAll(std::span(recording_.nodes).subspan(begin_), std::current_exception());
    has_blamed_ = true;
  }
  stay_pending.release();
  Finish();
  return true;
}

void Flush::Prepare() {
  if (recording_.checks_on_device && is_gated_.empty()) {
    is_gated_ = state_.gates.Add(recording_, liveness_);
    liveness_.Update(recording_);
  }
  if (discarded_rounds_.empty()) {
    discarded_rounds_ = FindDiscardedRounds(recording_, liveness_, discarded_);
    for (int round : discarded_rounds_) {
      for (int slot : recording_.nodes[round].results()) liveness_.Keep(slot);
    }
    if (!discarded_rounds_.empty()) liveness_.Update(recording_);
  }
  Divide();
  is_prepared_ = true;
}

// Tries the cheap ways first: a known program, a known padded one, and known pieces.
void Flush::Divide() {
  int count = static_cast<int>(recording_.nodes.size());
  ends_ = {count};
  for (int round : std::views::reverse(discarded_rounds_)) {
    if (round + 1 < count) ends_.push_back(round + 1);
  }
  // Ctrl-C may have ended an earlier call after it had padded the recording.
  if (!exact_nodes_.empty()) return;
  bool is_whole = ends_.size() == 1;
  bool can_run_exact = !Padder::IsNeeded(recording_);
  if (can_run_exact && (!is_whole || NewStep({recording_, 0, count}))) return;

  Piece exact = step_ ? std::move(step_->piece) : Piece(recording_, 0, count);
  step_.reset();
  std::vector<Node> exact_nodes = recording_.nodes;
  std::optional<Hash> buckets = state_.padder.Pad(recording_, exact);
  if (buckets) {
    exact_nodes_ = std::move(exact_nodes);
    liveness_.Update(recording_);
    if (!is_whole || NewStep({recording_, 0, count})) return;
    step_.reset();
  }
  ends_ = state_.splitter.Split(recording_, buckets.value_or(Hash()));
  std::ranges::reverse(ends_);
}

bool Flush::RunPieces(Waiting waiting) {
  while (!ends_.empty()) {
    if (waits_for_device_) {
      if (waiting == Waiting::kNo && !state_.queue.IsIdle()) return false;
      state_.queue.Wait();
      waits_for_device_ = false;
    }
    try {
      if (step_ && step_->launched) {
        Conclude();
      } else {
        TryLaunch();
      }
    } catch (const c10::DistBackendError&) {
      throw;
    } catch (c10::Error& error) {
      if (!step_) throw;
      Salvage(error);
    }
  }
  return true;
}

void Flush::Finish() {
  outcomes_.UndoUpdates();
  if (has_blamed_) return;
  if (unpadded_cause_) {
    ReportPaddingFailure(*unpadded_cause_);
  } else if (split_cause_) {
    TORCH_WARN_ONCE("torch_tpu: a fused program failed and ran in parts, which is slow: ",
                    *split_cause_);
  }
}

bool Flush::NewStep(Piece piece) {
  step_.reset();
  LoseFailedInputs(piece);
  Demand demand = outcomes_.DemandOf(piece);
  step_ = std::make_unique<Step>(std::move(piece), std::move(demand), state_.queue.failures());
  if (step_->demand.IsEmpty()) return true;
  step_->compiled = state_.programs.Find(recording_, step_->piece, step_->demand);
  return step_->compiled.program != nullptr;
}

void Flush::TryLaunch() {
  if (!step_ || step_->known_failures != state_.queue.failures()) {
    NewStep({recording_, begin_, ends_.back()});
  }
  Step& step = *step_;
  if (step.demand.IsEmpty()) return EndStep();
  if (!step.compiled.program) {
    step.compiled = state_.programs.Compile(recording_, step.piece, step.demand);
  }

  state_.queue.MakeRoom();
  if (step.known_failures != state_.queue.failures()) return;
  std::vector<int64_t> kept = KeptArguments();
  bool donates = kept.size() < step.compiled.program->donated.size();
  waits_for_device_ = donates && !state_.queue.IsEmpty();
  if (!waits_for_device_) Launch(std::move(kept));
}

std::vector<int64_t> Flush::KeptArguments() const {
  const Piece& piece = step_->piece;
  const Program& program = *step_->compiled.program;
  std::vector<int64_t> kept;
  for (int argument : program.donated) {
    int slot = piece.inputs[program.arguments[argument]];
    if (liveness_.IsNeededFrom(slot, piece.end) || DataOf(slot).SharesBuffer()) {
      kept.push_back(argument);
    }
  }
  return kept;
}

void Flush::Launch(std::vector<int64_t> kept_arguments) {
  Step& step = *step_;
  const Piece& piece = step.piece;
  const Program& program = *step.compiled.program;
  Request request{.kept = std::move(kept_arguments), .verdicts = program.verdicts};
  request.arguments.reserve(program.arguments.size());
  for (int input : program.arguments) {
    request.arguments.push_back(DataOf(piece.inputs[input]).buffer()->get());
  }
  for (int output : program.outputs) {
    request.new_bytes += DataOf(piece.results[output]).buffer_type().bytes();
  }
  std::vector<int> donated_slots;
  for (int argument : program.donated) {
    if (std::ranges::binary_search(request.kept, argument)) continue;
    donated_slots.push_back(piece.inputs[program.arguments[argument]]);
    request.new_bytes -= DataOf(donated_slots.back()).buffer_type().bytes();
  }

  auto [buffers, launched] = state_.queue.Launch(*step.compiled.executable, request);
  step.donated_slots = std::move(donated_slots);
  for (int slot : step.donated_slots) DataOf(slot).DropBuffer();
  for (size_t i = 0; i < buffers.size(); ++i) {
    DataOf(piece.results[program.outputs[i]]).SetBuffer(std::move(buffers[i]));
  }
  if (program.verdicts > 0 || !program.has_run) {
    step.launched = launched;
    waits_for_device_ = true;
  } else {
    Watch(*launched);
    EndStep();
  }
}

// The flush goes on without waiting, so the queue has to know what a failure would spoil.
void Flush::Watch(Launched& launched) {
  const Piece& piece = step_->piece;
  auto is_result = [&](int slot) { return std::ranges::binary_search(piece.results, slot); };
  const std::vector<int>& outputs = step_->compiled.program->outputs;
  launched.outputs.reserve(outputs.size());
  for (int output : outputs) {
    int slot = piece.results[output];
    int before = recording_.previous[slot];
    while (before >= 0 && is_result(before)) before = recording_.previous[before];
    bool can_undo = before >= 0 && DataOf(before).buffer();
    if (can_undo) liveness_.Keep(before);
    launched.outputs.emplace_back(recording_.slots[slot],
                                  can_undo ? recording_.slots[before] : DataRef());
  }
  launched.thread = piece.nodes.back().thread;
  launched.trains = std::ranges::any_of(
      piece.nodes, [](const Node& node) { return node.phase != Phase::kOther; });
}

void Flush::Conclude() {
  const Step& step = *step_;
  if (step.launched->error) std::rethrow_exception(step.launched->error);
  const Program& program = *step.compiled.program;
  program.has_run = true;
  if (program.verdicts > 0) {
    outcomes_.ApplyVerdicts(step.piece, step.demand, step.launched->verdicts, is_gated_);
  }
  EndStep();
}

void Flush::EndStep() {
  const Piece& piece = step_->piece;
  for (int slot : piece.inputs) {
    if (!liveness_.IsNeededFrom(slot, piece.end)) DataOf(slot).DropBuffer();
  }
  if (std::ranges::binary_search(discarded_rounds_, piece.end - 1)) {
    for (int slot : piece.nodes.back().results()) {
      if (!liveness_.IsWanted(slot)) DataOf(slot).DropBuffer();
    }
  }
  begin_ = piece.end;
  ends_.pop_back();
  step_.reset();
}

// Halves a piece that failed, so that only the op at fault and what depends on it are lost.
void Flush::Salvage(c10::Error& error) {
  std::unique_ptr<Step> failed = std::move(step_);
  const Step& step = *failed;
  const Piece& piece = step.piece;
  for (int slot : piece.results) DataOf(slot).DropBuffer();
  bool has_lost_input = LoseDonatedInputs(step);
  has_lost_input |= LoseFailedInputs(piece);
  if (step.compiled.program) {
    for (int input : step.compiled.program->arguments) {
      has_lost_input |= DataOf(piece.inputs[input]).is_lost();
    }
  }
  // With less to compute or more memory, the same piece may well run.
  if (has_lost_input) return;
  bool lacks_memory = dynamic_cast<c10::OutOfMemoryError*>(&error) != nullptr;
  if (lacks_memory && FreeMemory() && step.compiled.program) return;

  if (piece.nodes.size() > 1) {
    if (!split_cause_) split_cause_ = error.what_without_backtrace();
    ends_.push_back(std::midpoint(piece.begin, piece.end));
  } else if (!lacks_memory && Unpad(piece.begin)) {
    unpadded_cause_ = error.what_without_backtrace();
  } else {
    outcomes_.Blame(piece.nodes[0], error);
    has_blamed_ = true;
    step_ = std::move(failed);
    EndStep();
  }
}

// Earlier executions give back their inputs and their scratch memory as they end.
bool Flush::FreeMemory() {
  bool was_busy = !state_.queue.IsEmpty();
  state_.queue.Wait();
  return was_busy || cache::ReleaseIdleExecutables();
}

// PJRT fails every output if any input holds an error. Marking such inputs as lost spares the
// results that do not depend on them.
bool Flush::LoseFailedInputs(const Piece& piece) {
  if (state_.queue.failures() == 0) return false;
  bool has_found = false;
  for (int slot : piece.inputs) {
    Data& input = DataOf(slot);
    auto failure = [&] { return input.buffer() ? input.buffer()->Failure() : nullptr; };
    if (!failure()) continue;
    has_found = true;
    // Waiting gives a fault to each output of a failed execution. What still fails is an upload.
    state_.queue.Wait();
    if (!failure()) continue;
    if (input.number) {
      input.ShareContents(*Upload(input.device(), input.type(), input.number->data()));
    } else {
      input.Lose(state_.faults.Add(failure(), piece.nodes.back().thread));
    }
  }
  return has_found;
}

bool Flush::LoseDonatedInputs(const Step& step) {
  std::vector<int> lost = step.donated_slots;
  std::ranges::copy_if(step.piece.inputs, std::back_inserter(lost), [&](int slot) {
    return DataOf(slot).buffer() && DataOf(slot).buffer()->IsDonated();
  });
  if (lost.empty()) return false;
  FaultRef fault = state_.faults.Add(std::current_exception(), step.piece.nodes.back().thread);
  for (int slot : lost) DataOf(slot).Lose(fault);
  return true;
}

bool Flush::Unpad(int index) {
  Node& node = recording_.nodes[index];
  if (exact_nodes_.empty() || exact_nodes_[index].kernel == node.kernel) return false;
  state_.padder.Unpad(recording_, node, exact_nodes_[index]);
  exact_nodes_[index] = node;
  liveness_.Update(recording_);
  return true;
}

}  // namespace torch_tpu::graph
