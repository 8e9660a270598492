#include "vote/arbiter.h"

#include <gtest/gtest.h>

namespace torch_tpu::unit {
namespace {

using vote::Calls;
using vote::Message;
using Kind = Message::Kind;
using Kinds = std::vector<Kind>;
using namespace std::chrono_literals;

class ArbiterTest : public testing::Test {
 protected:
  static Calls CallsOf(const std::string& group, Dims members, int64_t first = 0,
                       int64_t count = 1) {
    return {.group = group,
            .channel = group,
            .members = std::move(members),
            .first = first,
            .count = count};
  }

  // Each message takes the way that it takes between ranks.
  void Send(int64_t rank, Message message) {
    message.timeout = 10s;
    arbiter_.Receive(rank, Message::Parse(message.Serialized()), now_);
  }
  void Propose(int64_t rank, std::vector<Calls> calls, const std::string& program = "same",
               bool is_compiled = true) {
    Send(rank, {.kind = Kind::kPropose,
                .calls = std::move(calls),
                .program = program,
                .is_compiled = is_compiled});
  }
  void Offer(int64_t rank, const Calls& call, const std::string& text = "all_reduce") {
    Send(rank, {.kind = Kind::kOffer, .ballot = call.group[0], .calls = {call}, .text = text});
  }
  void Wait(Clock::duration time) { arbiter_.Tick(now_ += time); }

  Kinds KindsFor(int64_t rank) {
    Kinds kinds;
    for (const Message& answer : answers_[rank]) kinds.push_back(answer.kind);
    return kinds;
  }

  std::map<int64_t, std::vector<Message>> answers_;
  vote::Arbiter arbiter_{
      [this](int64_t rank, const Message& answer) { answers_[rank].push_back(answer); }};
  Clock::time_point now_ = Clock::now();
};

TEST_F(ArbiterTest, AGridGoesOnlyOnceItsFarthestRankHasAgreed) {
  auto grid = [](int64_t rank) {
    return std::vector{rank < 2 ? CallsOf("row 0", {0, 1}) : CallsOf("row 1", {2, 3}),
                       rank % 2 == 0 ? CallsOf("column 0", {0, 2}) : CallsOf("column 1", {1, 3})};
  };
  for (int64_t rank : {0, 1, 2}) Propose(rank, grid(rank));
  EXPECT_TRUE(answers_.empty());
  Propose(3, grid(3));
  for (int64_t rank : {0, 1, 2, 3}) {
    ASSERT_EQ(KindsFor(rank), Kinds{Kind::kGo});
    EXPECT_EQ(answers_[rank][0].serial, answers_[0][0].serial);
  }
}

TEST_F(ArbiterTest, AnotherProgramOrAnotherCutSplitsAllRanks) {
  Propose(0, {CallsOf("a", {0, 1})});
  Propose(1, {CallsOf("a", {0, 1})}, "other");
  Propose(0, {CallsOf("b", {0, 1}, 0, 3)});
  Propose(1, {CallsOf("b", {0, 1}, 0, 2)});
  for (int64_t rank : {0, 1}) EXPECT_EQ(KindsFor(rank), (Kinds{Kind::kSplit, Kind::kSplit}));
}

TEST_F(ArbiterTest, AnOfferSplitsTheProposalsThatHoldItsCall) {
  Propose(0, {CallsOf("a", {0, 1, 2}, 0, 3)});
  Offer(1, CallsOf("a", {0, 1, 2}, 1));
  Propose(2, {CallsOf("a", {0, 1, 2}, 0, 3)});
  EXPECT_EQ(KindsFor(0), Kinds{Kind::kSplit});
  EXPECT_EQ(KindsFor(2), Kinds{Kind::kSplit});
}

TEST_F(ArbiterTest, AWarmRankWaitsUntilAColdOneHasCompiled) {
  Propose(0, {CallsOf("a", {0, 1})});
  Propose(1, {CallsOf("a", {0, 1})}, "same", /*is_compiled=*/false);
  EXPECT_EQ(KindsFor(0), Kinds{});
  Send(1, {Kind::kPropose});
  EXPECT_EQ(KindsFor(0), Kinds{Kind::kGo});
  EXPECT_EQ(KindsFor(1), (Kinds{Kind::kCompile, Kind::kGo}));
}

TEST_F(ArbiterTest, RanksThatEnterGroupsInOtherOrdersLaunchInOneOrder) {
  Offer(0, CallsOf("a", {0, 1}));
  Offer(1, CallsOf("b", {0, 1}));
  Offer(0, CallsOf("b", {0, 1}));
  Offer(1, CallsOf("a", {0, 1}));
  for (int64_t rank : {0, 1}) {
    ASSERT_EQ(KindsFor(rank), (Kinds{Kind::kGo, Kind::kGo}));
    EXPECT_EQ(answers_[rank][0].ballot, 'b');
  }
}

TEST_F(ArbiterTest, OnlyTheRemarksOfCallsMayDiffer) {
  Offer(0, CallsOf("a", {0, 1}), "all_reduce on 6 (shape [2, 3])");
  Offer(1, CallsOf("a", {0, 1}), "all_reduce on 6 (shape [6])");
  Offer(0, CallsOf("a", {0, 1}, 1), "all_reduce on 6");
  Offer(1, CallsOf("a", {0, 1}, 1), "broadcast on 6");
  ASSERT_EQ(KindsFor(1), (Kinds{Kind::kGo, Kind::kRefuse}));
  EXPECT_TRUE(answers_[1][1].failure.ends_with(
      "rank 0 called all_reduce on 6, but rank 1 called broadcast on 6"));
}

TEST_F(ArbiterTest, ALateRankIsNudgedAndThenNamed) {
  Offer(0, CallsOf("a", {0, 1}));
  Wait(1s);
  EXPECT_EQ(KindsFor(1), Kinds{Kind::kNudge});
  EXPECT_EQ(KindsFor(0), Kinds{});
  Wait(10s);
  ASSERT_EQ(KindsFor(0), Kinds{Kind::kRefuse});
  EXPECT_TRUE(answers_[0][0].failure.starts_with("the ranks [1] have died or did not come"));
}

TEST_F(ArbiterTest, ARankThatLeavesEndsOnlyTheWaitsForIt) {
  Offer(0, CallsOf("a", {0, 2}));
  Offer(1, CallsOf("b", {1, 3}));
  Send(2, {.kind = Kind::kLeave, .failure = "has ended with IndexError"});
  ASSERT_EQ(KindsFor(0), (Kinds{Kind::kNews, Kind::kRefuse}));
  EXPECT_EQ(answers_[0][1].failure, "rank 2 has ended with IndexError");
  EXPECT_EQ(KindsFor(1), Kinds{Kind::kNews});
}

}  // namespace
}  // namespace torch_tpu::unit
