#include "tape/recorder.h"

#include <c10/util/SmallVector.h>

#include "base/activity.h"
#include "base/settings.h"
#include "tape/parts.h"

namespace torch_tpu::tape {
namespace {

std::weak_ptr<const void> LifeOfThisThread() {
  thread_local auto life = std::make_shared<char>();
  return life;
}

}  // namespace

std::span<Data* const> Recorder::Append(const Op& op) {
  ForEachPart(op, latest_results_, [&](const Op& part) { return AppendPart(part); });
  return latest_results_;
}

std::span<const DataRef> Recorder::AppendPart(Op op) {
  const KernelRef& kernel = op.kernel;
  bool is_known_to_host = !kernel->derivations.empty();
  c10::SmallVector<HostValueRef, 8> host_values;
  if (is_known_to_host) {
    for (const Op::Operand& operand : op.operands)
      host_values.push_back(operand.data->on_host.value);
  }
  op.checks_on_device = host_checks_.Make(kernel, host_values);

  latest_lane_ = &LaneOf(CurrentThread());
  Tape& tape = latest_lane_->tape;
  auto take_from_other_tape = [&](const Data* data) {
    const auto* recorded = data ? data->As<Data::Recorded>() : nullptr;
    if (!recorded || recorded->thread == tape.thread()) return;
    Lane& other = *FindLane(recorded->thread);
    Span span("tpu::cut", [] { return Note{RuleOf(CutReason::kOtherThread).description}; });
    Submit(other, other.tape.OpsUpTo(recorded->slot), CutReason::kOtherThread);
    has_cut_others_ = true;
  };
  for (const Op::Operand& operand : op.operands) take_from_other_tape(operand.data);
  std::ranges::for_each(op.previous, take_from_other_tape);

  std::span<const DataRef> results = tape.Append(op);
  for (size_t i = 0; is_known_to_host && i < results.size(); ++i) {
    results[i]->on_host.value = host_checks_.ValueOf(kernel, i, host_values);
  }
  return results;
}

void Recorder::FinishOp() {
  Lane& lane = *latest_lane_;
  if (Mode mode = settings().mode; mode != Mode::kFused) {
    Report(mode == Mode::kPerOp ? CutReason::kPerOp : CutReason::kBlocking);
  } else if (std::optional<CutPolicy::Cut> cut = lane.policy.OnOp(lane.tape.recording())) {
    Cut(lane, cut->count, cut->reason);
  }
  if (std::exchange(has_cut_others_, false)) runner_->Await(Work::All(), Progress::kQueued);
}

void Recorder::Report(const CutEvent& event, ThreadId thread) {
  CutRule rule = RuleOf(event.reason);
  bool is_for_all = rule.tapes == CutRule::Tapes::kAll;
  std::optional<Span> span;
  for (Lane& lane : lanes_) {
    if (!is_for_all && lane.tape.thread() != thread) continue;
    int64_t room_to_join = runner_->JoinsSteps() ? runner_->MemoryBytes() : 0;
    std::optional<int> count = lane.policy.OnEvent(event, lane.tape.recording(), room_to_join);
    if (!count) return;
    if (*count == 0) continue;
    if (!span) span.emplace("tpu::cut", [&] { return Note{rule.description}; });
    Submit(lane, *count, event.reason);
  }
  runner_->Await(is_for_all ? Work::All() : Work::OfThread(thread), rule.progress);
}

void Recorder::ReportUpload(const Type& type) {
  Lane* lane = FindLane(CurrentThread());
  if (!lane) return;
  auto cut = lane->policy.OnUpload(lane->tape.recording(), type, runner_->MemoryBytes());
  if (cut) Cut(*lane, cut->count, cut->reason);
}

void Recorder::Need(const Data& data, CutReason reason) {
  const auto* recorded = data.As<Data::Recorded>();
  if (!recorded) return;
  if (recorded->thread == CurrentThread()) return Report(reason);
  Lane& lane = *FindLane(recorded->thread);
  Cut(lane, lane.tape.OpsUpTo(recorded->slot), CutReason::kOtherThread);
}

void Recorder::CutIdleCollectives() {
  constexpr std::chrono::milliseconds kIdle(200);
  for (Lane& lane : lanes_) {
    if (std::exchange(lane.seen_end, lane.tape.end().ops) != lane.tape.end().ops) {
      lane.seen_at = Clock::now();
    } else if (lane.tape.recording().collectives > 0 && Clock::now() - lane.seen_at >= kIdle) {
      Submit(lane, lane.tape.size(), CutReason::kPeersWait);
    }
  }
  // No work is to be waited for, but all is to be set going.
  runner_->Await(Work::Of(kNoTicket), Progress::kQueued);
}

bool Recorder::HasCollectives() const {
  return std::ranges::any_of(
      lanes_, [](const Lane& lane) { return lane.tape.recording().collectives > 0; });
}

std::shared_ptr<Mark> Recorder::NewMark() {
  Lane* lane = FindLane(CurrentThread());
  if (!lane || lane->tape.size() == 0) return std::make_shared<Mark>(Position(), latest_ticket);
  auto mark = std::make_shared<Mark>(lane->tape.end());
  std::erase_if(lane->marks, std::mem_fn(&std::weak_ptr<Mark>::expired));
  lane->marks.push_back(mark);
  return mark;
}

Work Recorder::WorkBefore(const Mark& mark, CutReason reason) {
  if (!mark.ticket) {
    Lane& lane = *FindLane(mark.position.thread);
    Cut(lane, static_cast<int>(mark.position.ops - lane.tape.begin().ops), reason);
  }
  return Work::UpTo(mark.ticket.value_or(kNoTicket));
}

bool Recorder::HasChecksOnDevice() const {
  return std::ranges::any_of(
      lanes_, [](const Lane& lane) { return lane.tape.recording().HasChecksOnDevice(); });
}

Recorder::Lane* Recorder::FindLane(ThreadId thread) {
  for (Lane& lane : lanes_) {
    if (lane.tape.thread() == thread) return &lane;
  }
  return nullptr;
}

Recorder::Lane& Recorder::LaneOf(ThreadId thread) {
  if (Lane* lane = FindLane(thread)) return *lane;
  RemoveLanesOfEndedThreads();
  return lanes_.emplace_back(Lane{.tape = Tape(thread), .thread_life = LifeOfThisThread()});
}

// A server may start a thread for each request, and each may leave ops behind.
void Recorder::RemoveLanesOfEndedThreads() {
  lanes_.remove_if([&](Lane& lane) {
    if (!lane.thread_life.expired()) return false;
    if (lane.tape.size() > 0) {
      Submit(lane, lane.tape.size(), CutReason::kThreadEnded);
      has_cut_others_ = true;
    }
    return true;
  });
}

void Recorder::Submit(Lane& lane, int count, CutReason reason) {
  Recording recording = lane.tape.Cut(count, reason == CutReason::kBlock);
  recording.reason = RuleOf(reason).description;
  lane.policy.OnCut(recording);
  std::erase_if(lane.marks, [&](const std::weak_ptr<Mark>& weak) {
    std::shared_ptr<Mark> mark = weak.lock();
    if (mark && mark->position.ops <= lane.tape.begin().ops) mark->ticket = recording.ticket;
    return !mark || mark->ticket;
  });
  runner_->Submit(std::move(recording), RuleOf(reason).discarded);
}

void Recorder::Cut(Lane& lane, int count, CutReason reason) {
  CutRule rule = RuleOf(reason);
  Span span("tpu::cut", [&] { return Note{rule.description}; });
  Submit(lane, count, reason);
  runner_->Await(Work::OfThread(lane.tape.thread()), rule.progress);
}

}  // namespace torch_tpu::tape
