#include "vote/delegate.h"

#include <c10/util/StringUtil.h>

#include "base/hash.h"
#include "base/metrics.h"

namespace torch_tpu::vote {

using Kind = Message::Kind;
using Verdict = Ballot::Verdict;

namespace {

Verdict VerdictOf(Kind answer) {
  if (answer == Kind::kCompile) return Verdict::kCompile;
  if (answer == Kind::kGo) return Verdict::kGo;
  return answer == Kind::kSplit ? Verdict::kSplit : Verdict::kRefused;
}

}  // namespace

Ballot::Ballot(DelegateRef delegate, Message question, bool takes_turn, std::function<void()> ring)
    : delegate_(std::move(delegate)),
      question_(std::move(question)),
      takes_turn_(takes_turn),
      ring_(std::move(ring)) {}

Verdict Ballot::verdict() {
  // The arbiter ends a wait by itself, so this is only for an arbiter that has stopped.
  constexpr std::chrono::seconds kGrace(10);
  std::scoped_lock lock(delegate_->mutex_);
  if (verdict_ == Verdict::kPending && Clock::now() > asked_at_ + question_.timeout + kGrace) {
    verdict_ = Verdict::kRefused;
    reason_ = "rank 0, or a rank that is compiling, did not come in time";
    delegate_->open_.erase(question_.ballot);
  }
  return verdict_;
}

void Ballot::ReportCompiled() {
  {
    std::scoped_lock lock(delegate_->mutex_);
    if (verdict_ != Verdict::kCompile) return;
    verdict_ = Verdict::kPending;
    asked_at_ = Clock::now();
  }
  ++metrics().host_meetings;
  delegate_->Tell({.kind = Kind::kPropose, .ballot = question_.ballot});
}

void Ballot::Withdraw(const std::string& reason) {
  delegate_->Tell({.kind = Kind::kWithdraw, .ballot = question_.ballot, .text = reason});
}

bool Ballot::IsItsTurn() {
  std::scoped_lock lock(delegate_->mutex_);
  return !delegate_->turns_.empty() && delegate_->turns_.front().ballot == question_.ballot;
}

void Ballot::EndTurn() {
  std::scoped_lock lock(delegate_->mutex_);
  delegate_->open_.erase(question_.ballot);
  auto is_own = [&](const Delegate::Turn& turn) { return turn.ballot == question_.ballot; };
  std::deque<Delegate::Turn>& turns = delegate_->turns_;
  if (std::erase_if(turns, is_own) > 0 && !turns.empty()) turns.front().ring();
}

int Ballot::LaunchId(int64_t index) const {
  Hash hash = Hash().Add(delegate_->world_.nonce).Add(serial_).Add(index);
  return static_cast<int>(Hash::Bucket()(hash) % std::numeric_limits<int>::max()) + 1;
}

void Ballot::Abandon(const std::string& cause) {
  delegate_->Tell({.kind = Kind::kBreak,
                   .calls = question_.calls,
                   .failure = c10::str("rank ", delegate_->world_.rank, " has failed: ", cause),
                   .serial = serial_});
}

void Ballot::CheckLaunch(Clock::time_point launched_at) {
  std::scoped_lock lock(delegate_->mutex_);
  auto abandoned = delegate_->abandoned_.find(serial_);
  TORCH_CHECK_WITH(DistBackendError, abandoned == delegate_->abandoned_.end(),
                   WithoutRemark(question_.text), " on rank ", delegate_->world_.rank,
                   " cannot finish, because ", abandoned->second);
  const std::string& news = delegate_->first_news_;
  TORCH_CHECK_WITH(DistBackendError, Clock::now() < launched_at + question_.timeout,
                   WithoutRemark(question_.text), " on rank ", delegate_->world_.rank,
                   " has not finished in ", question_.timeout.count(),
                   " ms, and the device is waiting for it. The likely cause: ",
                   news.empty() ? "another rank has died or is busy" : news);
}

BallotRef Delegate::Ask(Message question, bool takes_turn, std::function<void()> ring) {
  ++metrics().host_meetings;
  BallotRef ballot(
      new Ballot(shared_from_this(), std::move(question), takes_turn, std::move(ring)));
  {
    std::scoped_lock lock(mutex_);
    ballot->question_.ballot = ++latest_ballot_;
    if (!disconnection_.empty()) {
      ballot->verdict_ = Verdict::kRefused;
      ballot->reason_ = disconnection_;
      return ballot;
    }
    open_[latest_ballot_] = ballot.get();
  }
  Tell(ballot->question_);
  return ballot;
}

void Delegate::Leave(const std::string& cause) {
  Tell({.kind = Kind::kLeave, .failure = cause});
  Disconnect("the process group has been destroyed");
}

void Delegate::Tell(const Message& message) {
  // The arbiter stops listening to a rank that has left.
  if (message.kind == Kind::kLeave ? has_left_.exchange(true) : has_left_.load()) return;
  try {
    send_(message);
  } catch (const std::exception& error) {
    Disconnect(c10::str("rank 0 has died or cannot be reached: ", error.what()));
  }
}

void Delegate::Receive(const Message& answer) {
  if (answer.kind == Kind::kNudge) return on_nudge_();
  if (answer.kind == Kind::kFarewell) return;
  std::scoped_lock lock(mutex_);
  if (answer.kind == Kind::kNews) {
    if (first_news_.empty()) first_news_ = answer.failure;
    if (answer.serial > 0) abandoned_.try_emplace(answer.serial, answer.failure);
    return;
  }
  auto found = open_.find(answer.ballot);
  if (found == open_.end()) return;
  Ballot& ballot = *found->second;
  ballot.verdict_ = VerdictOf(answer.kind);
  ballot.reason_ = answer.kind == Kind::kSplit ? answer.text : answer.failure;
  ballot.serial_ = answer.serial;
  if (answer.kind != Kind::kCompile) open_.erase(found);
  if (answer.kind == Kind::kGo && ballot.takes_turn_)
    turns_.push_back({answer.ballot, ballot.ring_});
  ballot.ring_();
}

void Delegate::Disconnect(const std::string& cause) {
  std::scoped_lock lock(mutex_);
  // The first rank to go may be why the others did.
  if (disconnection_.empty())
    disconnection_ = first_news_.empty() ? cause : cause + ", after " + first_news_;
  if (first_news_.empty()) first_news_ = cause;
  for (const auto& [number, ballot] : std::exchange(open_, {})) {
    ballot->verdict_ = Verdict::kRefused;
    ballot->reason_ = disconnection_;
    ballot->ring_();
  }
}

}  // namespace torch_tpu::vote
