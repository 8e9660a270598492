#include "execute/proposal.h"

#include <c10/util/StringUtil.h>

#include <algorithm>

namespace torch_tpu::execute {
namespace {

using Verdict = vote::Ballot::Verdict;

const Node& FirstCollective(const Recording& recording) {
  return *std::ranges::find_if(recording.nodes,
                               [](const Node& node) { return node.collective != nullptr; });
}

}  // namespace

const char* Proposal::FindObjection(const Recording& recording) {
  // The other ranks would go on with values that follow from a bad index.
  if (recording.HasChecksOnDevice()) return "the device has to check indices before they are sent";
  const vote::DelegateRef& delegate = FirstCollective(recording).collective->delegate;
  for (const Node& node : recording.nodes) {
    const CollectiveRef& call = node.collective;
    if (!call) continue;
    if (!call->can_fuse || call->delegate != delegate)
      return "the job's ranks do not divide into groups like this one";
    // The script may need other results before the peers make this call.
    if (call->is_async && !call->is_awaited)
      return "the script has not waited for an asynchronous collective yet";
  }
  return nullptr;
}

Proposal::Proposal(Shared& shared, const FlushValues& values, const std::vector<Piece>& pieces)
    : shared_(shared), recording_(values.recording) {
  const CollectiveCall& first = *FirstCollective(recording_).collective;
  const vote::Delegate::World& world = first.delegate->world();
  Hash programs;
  bool is_compiled = true;
  for (const Piece& piece : pieces) {
    if (!piece.collective) continue;
    const Demand& demand = agreed_.emplace_back(piece, Demand::Of(piece, values.liveness)).demand;
    Hash text_hash = shared.programs.TextHashOf(recording_, piece, demand);
    programs.Add(text_hash);
    is_compiled &= cache::Find(text_hash, world.device_ids) != nullptr;
  }

  std::chrono::milliseconds timeout = first.timeout;
  for (const Node& node : recording_.nodes) {
    if (node.collective) timeout = std::min(timeout, node.collective->timeout);
  }
  std::string others =
      recording_.collectives > 1 ? c10::str(" and ", recording_.collectives - 1, " more") : "";
  ballot_ =
      first.delegate->Ask({.kind = vote::Message::Kind::kPropose,
                           .calls = CallsByGroup(),
                           .text = c10::str(vote::WithoutRemark(first.description), others,
                                            " (cut because ", recording_.reason, ")"),
                           .program = programs.Hex(),
                           .is_compiled = is_compiled,
                           .least_ranks = world.shares_process ? std::ssize(world.device_ids) : 0,
                           .timeout = timeout},
                          /*takes_turn=*/true, shared.NewsBell());
}

// Equal programs may still hold other calls: those of another group with the same members, or on
// arrays that have other sizes within their padding.
std::vector<vote::Calls> Proposal::CallsByGroup() const {
  std::vector<vote::Calls> all;
  for (uint64_t position = 0; const Node& node : recording_.nodes) {
    if (!node.collective) continue;
    const vote::Calls& place = node.collective->place;
    auto calls = std::ranges::find(all, place.channel, &vote::Calls::channel);
    if (calls == all.end()) {
      calls = all.insert(calls, place);
    } else {
      calls->count = place.first + 1 - calls->first;
    }
    Hash digest = Hash().Add(calls->digest).Add(position++).Add(place.first);
    digest.Add(vote::WithoutRemark(node.collective->description));
    for (int slot : recording_.OperandsOf(node)) {
      if (const PaddingRef& padding = recording_.slots[slot]->padding()) digest.Add(padding->id);
    }
    calls->digest = Hash::Bucket()(digest);
  }
  return all;
}

Obstacle Proposal::Advance() {
  switch (ballot_->verdict()) {
    case Verdict::kPending:
      return Obstacle::kPeers;
    case Verdict::kCompile:
      return Compile();
    case Verdict::kGo:
      return ballot_->IsItsTurn() ? Obstacle::kNone : Obstacle::kPeers;
    default:
      ReportUnfused(recording_, ballot_->reason());
      return Obstacle::kDisagreement;
  }
}

// A rank launches only once all have compiled, so that no device waits for a program that may fail.
Obstacle Proposal::Compile() {
  try {
    for (; compiled_ < agreed_.size(); ++compiled_) {
      const auto& [piece, demand] = agreed_[compiled_];
      if (!compilation_) compilation_ = shared_.programs.Prepare(recording_, piece, demand);
      if (!compilation_->is_done()) return Obstacle::kCompiler;
      shared_.programs.Add(piece, demand, *std::exchange(compilation_, nullptr));
    }
  } catch (const std::exception&) {
    ballot_->Withdraw("cannot compile its program");
    ReportUnfused(recording_, "the program does not compile");
    return Obstacle::kDisagreement;
  }
  ballot_->ReportCompiled();
  // The answer may have come at once.
  return Advance();
}

void Proposal::Require(const Piece& piece, const Demand& demand) const {
  const Agreed& next = agreed_.at(launched_);
  if (piece.key == next.piece.key && demand.results == next.demand.results) return;
  FaultRef fault = shared_.faults.FirstOf(recording_.thread);
  if (fault) std::rethrow_exception(fault->error);
  TORCH_CHECK_WITH(DistBackendError, false,
                   "an op has failed after the ranks had agreed on a program");
}

void Proposal::NoteLaunch() {
  if (++launched_ == agreed_.size()) ballot_->EndTurn();
}

void Proposal::End() {
  if (launched_ == agreed_.size()) return;
  FaultRef fault = shared_.faults.FirstOf(recording_.thread);
  ballot_->Abandon(fault ? fault->Message() : "a program did not run");
  ballot_->EndTurn();
}

void ReportUnfused(const Recording& recording, const std::string& reason) {
  // A send or a receive is alone on its tape, and is never fused.
  const vote::Calls& place = FirstCollective(recording).collective->place;
  if (site_watchers == 0 || place.channel != place.group) return;
  Journal::Add("tpu::unfused",
               {.detail = reason,
                .advice = "collectives overlap with other work only if all ranks run the same ops "
                          "on the same shapes, and read values in the same places",
                .site = FirstCollective(recording).site});
}

}  // namespace torch_tpu::execute
