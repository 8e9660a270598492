#include "execute/step.h"

#include <algorithm>

namespace torch_tpu::execute {

Step::Step(Shared& shared, FlushValues& values, const Piece& piece)
    : shared_(shared),
      values_(values),
      piece_(piece),
      demand_(values.outcomes.DemandOf(piece_)),
      known_failures_(shared.queue.failures()) {
  shared.partitioner.Place(values.recording, piece_, demand_);
  if (!demand_.IsEmpty()) compiled_ = shared.programs.Find(values.recording, piece_, demand_);
}

Obstacle Step::Advance() {
  if (demand_.IsEmpty()) return Obstacle::kNone;
  Partitioner::Settle(values_.recording, piece_, demand_);
  if (!program()) {
    if (Obstacle obstacle = Compile(); obstacle != Obstacle::kNone) return obstacle;
  }
  if (!execution_) {
    if (Obstacle obstacle = TryLaunch(); obstacle != Obstacle::kNone) return obstacle;
    if (program()->verdicts == 0 && program()->has_run) {
      TellQueueOfOutputs();
      return Obstacle::kNone;
    }
    held_until_ = shared_.queue.launched();
  }
  if (shared_.queue.retired() < held_until_) return Obstacle::kHeld;
  ReadOutcome();
  return Obstacle::kNone;
}

Obstacle Step::Compile() {
  if (!compilation_) compilation_ = shared_.programs.Prepare(values_.recording, piece_, demand_);
  if (!compilation_->is_done()) return Obstacle::kCompiler;
  compiled_ = shared_.programs.Add(piece_, demand_, *std::exchange(compilation_, nullptr));
  return Obstacle::kNone;
}

Obstacle Step::TryLaunch() {
  Queue& queue = shared_.queue;
  // The later pieces of a recording need not keep its thread waiting, or else the device would have
  // little left to do when the thread went on.
  if (queue.IsFull()) {
    return piece_.begin > 0 && program()->has_run ? Obstacle::kHeld : Obstacle::kDevice;
  }
  // What other threads launch from now on cannot reach the flush's inputs.
  if (!values_.earlier_executions) values_.earlier_executions = queue.launched();
  Donation donation = ChooseDonation(values_.recording, values_.liveness, piece_, *program());
  if (!donation.slots.empty() && queue.retired() < values_.earlier_executions) {
    return Obstacle::kHeld;
  }
  Launch(std::move(donation));
  return Obstacle::kNone;
}

void Step::Launch(Donation donation) {
  Span span("tpu::launch");
  const Program& program = *compiled_.program;
  Request request{.ticket = values_.recording.ticket,
                  .thread = values_.recording.thread,
                  .call = {.kept = std::move(donation.kept_arguments)},
                  .verdicts = program.verdicts};
  request.call.arguments.reserve(program.arguments.size());
  for (int input : program.arguments) {
    request.call.arguments.push_back(values_[piece_.inputs[input]].buffer());
  }
  for (int output : program.outputs) {
    Data& result = values_[piece_.results[output]];
    if (program.provides.partition) {
      // The program may also have outputs that the demand has not placed.
      result.SetSharding(program.provides.shardings[output]);
      request.call.shardings.push_back(result.sharding());
    }
    request.new_bytes += result.held_bytes();
  }
  for (int slot : donation.slots) request.new_bytes -= values_[slot].held_bytes();
  ReportShardings(values_.recording, piece_, program);

  std::vector<pjrt::Buffer> buffers;
  std::tie(buffers, execution_) = shared_.queue.Launch(*compiled_.executable, request);
  donated_slots_ = std::move(donation.slots);
  for (int slot : donated_slots_) values_[slot].DropBuffer();
  for (size_t i = 0; i < buffers.size(); ++i) {
    shared_.memory.Attach(values_[piece_.results[program.outputs[i]]], std::move(buffers[i]));
  }
}

// The flush goes on without waiting, so the queue has to know what a failure would spoil.
void Step::TellQueueOfOutputs() {
  const Recording& recording = values_.recording;
  auto is_result = [&](int slot) { return piece_.Writes(slot); };
  execution_->outputs.reserve(program()->outputs.size());
  for (int output : program()->outputs) {
    int slot = piece_.results[output];
    int before = recording.previous[slot];
    while (before >= 0 && is_result(before)) before = recording.previous[before];
    bool can_undo = before >= 0 && values_[before].buffer();
    if (can_undo) values_.liveness.Keep(before);
    execution_->outputs.emplace_back(recording.slots[slot],
                                     can_undo ? recording.slots[before] : DataRef());
  }
  execution_->trains = std::ranges::any_of(
      piece_.nodes, [](const Node& node) { return node.phase != Phase::kOther; });
}

void Step::ReadOutcome() {
  if (execution_->error) std::rethrow_exception(execution_->error);
  program()->has_run = true;
  if (program()->verdicts > 0)
    values_.outcomes.ApplyVerdicts(piece_, demand_, execution_->verdicts);
}

}  // namespace torch_tpu::execute
