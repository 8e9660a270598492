#include "execute/barriers.h"

#include "fakes.h"

namespace torch_tpu::unit {
namespace {

using Barriers = std::map<size_t, std::set<int>>;

// Two checkpointed blocks. Their results are 0 and 1 forward, then for each block in reverse its
// recomputation and its gradient: 2 and 3, 4 and 5. The one input has the code ~0.
Barriers BarriersOfTwoBlocks(Phase second_run, std::vector<bool> demanded) {
  Tape tape(1);
  DataRef input = Input();
  DataRef middle = Call(tape, FakeKernel("block"), {input});
  DataRef gradient = Call(tape, FakeKernel("block"), {middle});
  for (const DataRef& saved : {middle, input}) {
    DataRef again = Call(tape, FakeKernel("block"), {saved}, second_run);
    gradient = Call(tape, FakeKernel("gradient"), {gradient, again}, Phase::kBackward);
  }
  return execute::FindBarriers(Piece(tape.recording()),
                               {std::move(demanded), std::vector(6, false)});
}

TEST(Barriers, AreNotNeededWithoutRecomputation) {
  EXPECT_TRUE(BarriersOfTwoBlocks(Phase::kBackward, std::vector(6, true)).empty());
}

TEST(Barriers, TieEachRecomputationToTheGradientBeforeIt) {
  EXPECT_EQ(BarriersOfTwoBlocks(Phase::kRecomputation, {false, false, false, false, false, true}),
            (Barriers{{2, {0, 1}}, {4, {~0, 3}}}));
}

TEST(Barriers, HoldOnToNothingThatIsNotNeeded) {
  Barriers barriers =
      BarriersOfTwoBlocks(Phase::kRecomputation, {false, false, false, false, true, false});
  EXPECT_EQ(barriers, (Barriers{{2, {}}, {4, {~0}}}));
}

}  // namespace
}  // namespace torch_tpu::unit
