#include "vote/arbiter.h"

#include <c10/util/ArrayRef.h>
#include <c10/util/StringUtil.h>

namespace torch_tpu::vote {
namespace {

using Kind = Message::Kind;

std::string Lateness(const Dims& absent, std::chrono::milliseconds timeout) {
  return c10::str("the ranks ", c10::IntArrayRef(absent),
                  " have died or did not come in time, which is ", timeout.count(), "ms");
}

}  // namespace

Dims Arbiter::Round::Absent() const {
  Dims absent = calls.members;
  std::erase_if(absent, [&](int64_t rank) { return questions.contains(rank); });
  return absent;
}

std::vector<Arbiter::Round*> Arbiter::Overlapping(Rounds& rounds, const Calls& calls) {
  std::vector<Round*> found;
  auto end = rounds.lower_bound({calls.channel, calls.first + calls.count});
  for (auto next = rounds.lower_bound({calls.channel, 0}); next != end; ++next) {
    const Calls& other = next->second.calls;
    if (other.first + other.count > calls.first) found.push_back(&next->second);
  }
  return found;
}

void Arbiter::Receive(int64_t rank, Message message, Clock::time_point now) {
  ranks_.insert(rank);
  auto known = proposals_.find({rank, message.ballot});
  QuestionRef proposal = known == proposals_.end() ? nullptr : known->second;
  auto question = std::make_shared<Question>(rank, std::move(message), now);
  const Message& received = question->message;
  switch (received.kind) {
    case Kind::kPropose:
      // A second message of a proposal that has been split meanwhile has no calls.
      if (!received.calls.empty()) return Propose(question);
      if (!proposal) return;
      proposal->message.is_compiled = true;
      return Decide(Quorum(proposal));
    case Kind::kWithdraw:
      if (proposal) Split(proposal, c10::str("rank ", rank, " ", received.text));
      return;
    case Kind::kOffer:
      return Offer(question);
    case Kind::kSeek:
      searches_.push_back(question);
      return AnswerSearches();
    case Kind::kBreak:
      for (const Calls& calls : received.calls) broken_.try_emplace(calls.group, received.failure);
      if (received.serial > 0) Announce(received.failure, received.serial);
      return EndHopelessRounds();
    default:
      if (!departed_.try_emplace(rank, c10::str("rank ", rank, " ", received.failure)).second)
        return;
      departure_order_.push_back(rank);
      ranks_.erase(rank);
      send_(rank, {Kind::kFarewell});
      Announce(departed_[rank], 0);
      return EndHopelessRounds();
  }
}

void Arbiter::Propose(const QuestionRef& proposal) {
  if (std::string objection = FindObjection(*proposal); !objection.empty()) {
    return Answer(*proposal, {.kind = Kind::kSplit, .text = objection});
  }
  proposals_[{proposal->rank, proposal->message.ballot}] = proposal;
  for (const Calls& calls : proposal->message.calls) {
    Round& round = proposed_.try_emplace({calls.channel, calls.first}, calls).first->second;
    round.questions[proposal->rank] = proposal;
  }
  Decide(Quorum(proposal));
  if (!broken_.empty() || !departed_.empty()) EndHopelessRounds();
}

std::string Arbiter::FindObjection(const Question& proposal) {
  const Message& ours = proposal.message;
  for (const Calls& calls : ours.calls) {
    for (const Round* round : Overlapping(offered_, calls)) {
      return c10::str("rank ", round->first().rank, " ran ", round->first().message.text,
                      " on its own");
    }
    for (const Round* round : Overlapping(proposed_, calls)) {
      const Message& theirs = round->first().message;
      bool has_same_calls = calls.first == round->calls.first && calls.count == round->calls.count;
      if (has_same_calls && calls.digest == round->calls.digest && ours.program == theirs.program)
        continue;

      std::string reason = has_same_calls
                               ? c10::str("rank ", proposal.rank,
                                          " has other ops, shapes or live tensors than rank ",
                                          round->first().rank, " around the same collectives")
                               : c10::str("rank ", proposal.rank, " has ", ours.text, ", but rank ",
                                          round->first().rank, " has ", theirs.text);
      Split(QuestionRef(round->questions.begin()->second), reason);
      return reason;
    }
  }
  return "";
}

std::set<Arbiter::QuestionRef> Arbiter::Quorum(const QuestionRef& proposal) {
  std::set<QuestionRef> quorum = {proposal};
  std::set<const Round*> seen;
  for (std::vector<QuestionRef> unseen = {proposal}; !unseen.empty();) {
    QuestionRef next = std::move(unseen.back());
    unseen.pop_back();
    for (const Calls& calls : next->message.calls) {
      const Round& round = proposed_.at({calls.channel, calls.first});
      if (!round.is_complete()) return {};
      if (!seen.insert(&round).second) continue;
      for (const auto& [rank, other] : round.questions) {
        if (quorum.insert(other).second) unseen.push_back(other);
      }
    }
  }
  return quorum;
}

void Arbiter::Decide(const std::set<QuestionRef>& quorum) {
  if (quorum.empty()) return;
  if (std::ssize(quorum) < (*quorum.begin())->message.least_ranks) {
    return Split(*quorum.begin(), "the ranks are threads, and only some of them take part");
  }
  bool are_all_compiled = true;
  for (const QuestionRef& proposal : quorum) {
    if (proposal->message.is_compiled) continue;
    are_all_compiled = false;
    if (!std::exchange(proposal->was_told_to_compile, true)) Answer(*proposal, {Kind::kCompile});
  }
  if (!are_all_compiled) return;
  ++serial_;
  for (const QuestionRef& proposal : quorum) {
    Remove(proposal);
    Answer(*proposal, {.kind = Kind::kGo, .serial = serial_});
  }
}

void Arbiter::Split(const QuestionRef& proposal, const std::string& reason) {
  for (std::vector<QuestionRef> doomed = {proposal}; !doomed.empty();) {
    QuestionRef next = std::move(doomed.back());
    doomed.pop_back();
    if (proposals_.erase({next->rank, next->message.ballot}) == 0) continue;
    Answer(*next, {.kind = Kind::kSplit, .text = reason});
    for (const Calls& calls : next->message.calls) {
      auto round = proposed_.extract({calls.channel, calls.first});
      if (!round) continue;
      for (const auto& [rank, other] : round.mapped().questions) doomed.push_back(other);
    }
  }
}

void Arbiter::Remove(const QuestionRef& proposal) {
  proposals_.erase({proposal->rank, proposal->message.ballot});
  for (const Calls& calls : proposal->message.calls) proposed_.erase({calls.channel, calls.first});
}

void Arbiter::Offer(const QuestionRef& offer) {
  const Calls& call = offer->message.calls.at(0);
  if (std::vector<Round*> rounds = Overlapping(proposed_, call); !rounds.empty()) {
    Split(QuestionRef(rounds[0]->questions.begin()->second),
          c10::str("rank ", offer->rank, " ran ", offer->message.text, " on its own"));
  }
  auto entry = offered_.try_emplace({call.channel, call.first}, call).first;
  entry->second.questions[offer->rank] = offer;
  if (entry->second.is_complete()) return Decide(offered_.extract(entry).mapped());
  AnswerSearches();
  if (!broken_.empty() || !departed_.empty()) EndHopelessRounds();
}

void Arbiter::Decide(const Round& offers) {
  const Question& first = offers.first();
  std::string cause;
  for (const auto& [rank, offer] : offers.questions) {
    const Message& message = offer->message;
    if (WithoutRemark(message.text) != WithoutRemark(first.message.text)) {
      cause = c10::str("the ranks of a group disagree: rank ", first.rank, " called ",
                       first.message.text, ", but rank ", rank, " called ", message.text);
      break;
    }
    if (cause.empty() && !message.failure.empty()) {
      cause = c10::str("rank ", rank, " has failed: ", message.failure);
    }
  }
  ++serial_;
  for (const auto& [rank, offer] : offers.questions) {
    if (cause.empty()) {
      Answer(*offer, {.kind = Kind::kGo, .serial = serial_});
    } else {
      Refuse(*offer, cause);
    }
  }
}

void Arbiter::AnswerSearches() {
  searches_.remove_if([&](const QuestionRef& search) {
    for (int64_t i = 0; const Calls& call : search->message.calls) {
      if (offered_.contains({call.channel, call.first})) {
        Answer(*search, {.kind = Kind::kGo, .serial = i});
        return true;
      }
      ++i;
    }
    return false;
  });
}

std::string Arbiter::FindObstacle(const Round& round) const {
  if (auto found = broken_.find(round.calls.group); found != broken_.end()) return found->second;
  Dims absent = round.Absent();
  for (int64_t rank : departure_order_) {
    if (std::ranges::count(absent, rank) > 0) return departed_.at(rank);
  }
  return "";
}

void Arbiter::EndHopelessRounds() {
  std::vector<std::pair<QuestionRef, std::string>> hopeless;
  for (const auto& [key, round] : proposed_) {
    std::string cause = FindObstacle(round);
    if (!cause.empty()) hopeless.emplace_back(round.questions.begin()->second, cause);
  }
  for (const auto& [proposal, cause] : hopeless) Split(proposal, cause);

  std::erase_if(offered_, [&](const auto& entry) {
    std::string cause = FindObstacle(entry.second);
    if (cause.empty()) return false;
    for (const auto& [rank, offer] : entry.second.questions) Refuse(*offer, cause);
    return true;
  });
  searches_.remove_if([&](const QuestionRef& search) {
    auto found = broken_.find(search->message.calls.at(0).group);
    if (found != broken_.end()) Refuse(*search, found->second);
    return found != broken_.end();
  });
}

void Arbiter::Tick(Clock::time_point now) {
  std::set<int64_t> awaited;
  size_t broken_before = broken_.size();
  auto look_at = [&](const Question& question, const std::string& group, const Dims& absent) {
    Clock::duration waited = now - question.since;
    if (waited >= kBetweenNudges) awaited.insert(absent.begin(), absent.end());
    if (waited >= question.message.timeout && !absent.empty()) {
      broken_.try_emplace(group, Lateness(absent, question.message.timeout));
    }
  };
  for (const Rounds* rounds : {&proposed_, &offered_}) {
    for (const auto& [key, round] : *rounds) {
      auto since = [](const auto& entry) { return entry.second->since; };
      look_at(*std::ranges::min_element(round.questions, {}, since)->second, round.calls.group,
              round.Absent());
    }
  }
  for (const QuestionRef& search : searches_) {
    // The first member of a send is its sender.
    Dims senders;
    for (const Calls& call : search->message.calls) senders.push_back(call.members[0]);
    look_at(*search, search->message.calls[0].group, senders);
  }
  if (broken_.size() > broken_before) EndHopelessRounds();

  if (awaited.empty() || now - nudged_at_ < kBetweenNudges) return;
  nudged_at_ = now;
  for (int64_t rank : awaited) {
    if (!departed_.contains(rank)) send_(rank, {Kind::kNudge});
  }
}

void Arbiter::Refuse(const Question& offer, const std::string& cause) {
  Answer(offer, {.kind = Kind::kRefuse, .failure = cause});
}

void Arbiter::Answer(const Question& question, Message answer) {
  answer.ballot = question.message.ballot;
  if (!departed_.contains(question.rank)) send_(question.rank, answer);
}

void Arbiter::Announce(const std::string& failure, int64_t serial) {
  for (int64_t rank : ranks_)
    send_(rank, {.kind = Kind::kNews, .failure = failure, .serial = serial});
}

}  // namespace torch_tpu::vote
