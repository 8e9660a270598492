#pragma once

#include <list>
#include <map>
#include <set>

#include "base/interpreter.h"
#include "vote/message.h"

namespace torch_tpu::vote {

// Decides what the ranks' devices run together. A device hangs if it launches a collective that its
// peers do not, and XLA may reorder the collectives within a program. So ranks launch programs with
// collectives only if they all have the same ones, and otherwise run each collective on its own.
//
// One arbiter serves all groups of a job. Each rank launches in the order of its answers, so all
// devices have one order, even if the ranks have entered their groups in different ones.
//
// It has no thread and no clock of its own, and is not thread-safe.
class Arbiter {
 public:
  using Send = std::function<void(int64_t rank, const Message&)>;
  static constexpr std::chrono::milliseconds kBetweenNudges{250};

  explicit Arbiter(Send send) : send_(std::move(send)) {}

  void Receive(int64_t rank, Message message, Clock::time_point now);
  // Nudges the ranks that others are waiting for, and ends the waits that have lasted too long.
  void Tick(Clock::time_point now);
  size_t departures() const { return departed_.size(); }

 private:
  // A proposal, an offer or a search that has yet to be answered.
  struct Question {
    int64_t rank;
    Message message;
    Clock::time_point since;
    bool was_told_to_compile = false;
  };
  using QuestionRef = std::shared_ptr<Question>;
  // The questions about some calls of a channel, by rank: offers of one call, or equal proposals.
  struct Round {
    Calls calls;
    std::map<int64_t, QuestionRef> questions;

    const Question& first() const { return *questions.begin()->second; }
    bool is_complete() const { return questions.size() == calls.members.size(); }
    Dims Absent() const;
  };
  // By channel and first call.
  using Rounds = std::map<std::pair<std::string, int64_t>, Round>;

  static std::vector<Round*> Overlapping(Rounds& rounds, const Calls& calls);

  void Propose(const QuestionRef& proposal);
  // Returns why the proposal cannot run as it is, or "". It splits the proposals that differ.
  std::string FindObjection(const Question& proposal);
  // Returns the proposals of all ranks that have to launch together, or none if any is missing.
  std::set<QuestionRef> Quorum(const QuestionRef& proposal);
  void Decide(const std::set<QuestionRef>& quorum);
  // Also splits all proposals that could only have run together with this one.
  void Split(const QuestionRef& proposal, const std::string& reason);
  void Remove(const QuestionRef& proposal);

  void Offer(const QuestionRef& offer);
  void Decide(const Round& offers);
  void AnswerSearches();

  // Returns why the round can never be complete, or "".
  std::string FindObstacle(const Round& round) const;
  void EndHopelessRounds();
  void Refuse(const Question& offer, const std::string& cause);
  void Answer(const Question& question, Message answer);
  void Announce(const std::string& failure, int64_t serial);

  Send send_;
  Rounds proposed_;
  Rounds offered_;
  std::map<std::pair<int64_t, int64_t>, QuestionRef> proposals_;
  std::list<QuestionRef> searches_;
  // The causes, by group and by rank.
  std::map<std::string, std::string> broken_;
  std::map<int64_t, std::string> departed_;
  // The first rank to go may be why the others did.
  Dims departure_order_;
  std::set<int64_t> ranks_;
  int64_t serial_ = 0;
  Clock::time_point nudged_at_;
};

}  // namespace torch_tpu::vote
