#include "execute/outcomes.h"

#include <algorithm>

#include "base/settings.h"

namespace torch_tpu::execute {
namespace {

std::exception_ptr ErrorOf(const hlo::Check& check, int64_t offender) {
  constexpr const char* kAdvice =
      ". The device found this after the call had returned; set TORCH_TPU_MODE=blocking to stop "
      "at the line that caused it.";
  try {
    check.Throw(offender, settings().mode == Mode::kBlocking ? "" : kAdvice);
  } catch (const c10::Error&) {
    return std::current_exception();
  }
}

}  // namespace

FaultRef Outcomes::FaultOfOperands(const Node& node) const {
  FaultRef first;
  for (int slot : recording_.OperandsOf(node)) {
    FaultRef fault = recording_.slots[slot]->FaultFor(recording_.thread);
    if (!fault) continue;
    if (!first || first->is_reported) first = fault;
    first->Cover(fault);
  }
  return first;
}

bool Outcomes::IsWantedUpdate(int slot) const {
  int previous = recording_.previous[slot];
  return previous >= 0 && liveness_.IsWanted(slot) &&
         (!recording_.slots[previous]->is_lost() || last_good_.contains(previous));
}

bool Outcomes::HasWantedUpdate(const Node& node) const {
  return std::ranges::any_of(node.results(), [&](int slot) { return IsWantedUpdate(slot); });
}

FaultRef Outcomes::Adopt(const Node& node, const FaultRef& fault) {
  bool trains = node.phase != Phase::kOther;
  if (!trains && !HasWantedUpdate(node)) return fault;

  // This thread must hear that its update or its step was left out. So a fault that has been
  // raised already, or that is another thread's, is made anew.
  FaultRef adopted = fault;
  if (fault->is_reported || fault->thread != recording_.thread) {
    FaultRef& renewed = renewed_[fault];
    if (!renewed) {
      renewed = faults_.Add(fault->error, recording_.thread);
      renewed->covers.push_back(fault);
    }
    adopted = renewed;
  }
  adopted->stops_training |= trains;
  return adopted;
}

void Outcomes::Fail(const Node& node, const FaultRef& fault) {
  FaultRef adopted = Adopt(node, fault);
  for (int slot : node.results()) {
    if (IsWantedUpdate(slot)) {
      int previous = recording_.previous[slot];
      auto earlier = last_good_.find(previous);
      int last_good = earlier == last_good_.end() ? previous : earlier->second;
      last_good_[slot] = last_good;
      liveness_.Keep(last_good);
    }
    recording_.slots[slot]->Lose(adopted);
  }
}

bool Outcomes::FailIfBlocked(const Node& node) {
  FaultRef fault = FaultOfOperands(node);
  // An optimizer's step is all or nothing, so even weight decay, which reads no gradient, stops.
  if (!fault && node.phase == Phase::kOptimizer && HasWantedUpdate(node)) {
    fault = faults_.StopperOf(recording_.thread);
  }
  if (fault) Fail(node, fault);
  return fault != nullptr;
}

Demand Outcomes::DemandOf(const Piece& piece) {
  Demand demand;
  demand.results.reserve(piece.results.size());
  demand.checks.reserve(piece.nodes.size());
  for (const Node& node : piece.nodes) {
    demand.checks.push_back(!FailIfBlocked(node) && node.checks_on_device);
  }
  for (int slot : piece.results) {
    demand.results.push_back(!recording_.slots[slot]->is_lost() &&
                             liveness_.IsNeededFrom(slot, piece.end));
  }
  return demand;
}

void Outcomes::Blame(const Node& node, const c10::Error& error) {
  std::string place = node.site ? c10::str(" at ", node.site->file, ":", node.site->line) : "";
  std::string context = c10::str(" (in the op `", node.kernel->origin->op, "`", place, ")");
  FaultRef fault = faults_.Add(Reworded(error, error.msg() + context), recording_.thread);
  if (!first_blamed_) first_blamed_ = fault;
  first_blamed_->Cover(fault);
  fault->Cover(first_blamed_);
  Fail(node, fault);
}

void Outcomes::BlameAll(std::span<const Node> nodes, const std::exception_ptr& error) {
  FaultRef fault = faults_.Add(error, recording_.thread);
  for (const Node& node : nodes) Fail(node, fault);
}

FaultRef Outcomes::AddFailedCheck(const Node& node, const hlo::Check& check, int64_t offender) {
  FaultRef fault = faults_.Add(ErrorOf(check, offender), recording_.thread);
  fault->offender = offender;
  // A backward pass meets the bad index of its forward pass again, and that is one error.
  if (node.phase == Phase::kBackward || node.recomputes()) {
    for (const FaultRef& earlier : faults_.Unreported()) {
      if (earlier->offender == offender) fault->Cover(earlier);
    }
  }
  return fault;
}

void Outcomes::ApplyVerdicts(const Piece& piece, const Demand& demand, const Dims& verdicts) {
  auto verdict = verdicts.begin();
  for (size_t i = 0; i < piece.nodes.size(); ++i) {
    const Node& node = piece.nodes[i];
    // A check on a spoiled value says nothing.
    FaultRef fault = FaultOfOperands(node);
    for (size_t k = 0; demand.checks[i] && k < node.kernel->checks.size(); ++k, verdict += 2) {
      if (fault || verdict[0]) continue;
      fault = AddFailedCheck(node, node.kernel->checks[k], verdict[1]);
    }
    if (!fault) continue;
    fault = Adopt(node, fault);
    for (int slot : node.results()) {
      Data& result = *recording_.slots[slot];
      if (result.is_lost()) continue;
      if (is_gated_[slot] && !recording_.slots[recording_.previous[slot]]->is_lost()) {
        result.MarkSkipped(fault);
      } else {
        result.Lose(fault);
      }
    }
  }
}

void Outcomes::UndoUpdates() {
  for (auto [slot, last_good] : std::exchange(last_good_, {})) {
    const Data& old = *recording_.slots[last_good];
    Data& result = *recording_.slots[slot];
    if (!old.buffer()) continue;
    result.MarkSkipped(result.FaultFor(CurrentThread()));
    result.ShareContents(old);
  }
}

}  // namespace torch_tpu::execute
