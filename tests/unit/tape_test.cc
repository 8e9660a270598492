#include "execute/donation.h"
#include "fakes.h"

namespace torch_tpu::unit {
namespace {

TEST(Tape, LeavesTheOpsAfterACutAsIfTheyWereRecordedAnew) {
  Tape tape(1);
  DataRef weight = Input();
  DataRef first = Call(tape, FakeKernel("a"), {weight});
  DataRef second = Call(tape, FakeKernel("b"), {first, weight});
  Call(tape, FakeKernel("c"), {second, first});

  Recording cut = tape.Cut(1);
  EXPECT_EQ(cut.slots, (std::vector{weight, first}));
  EXPECT_EQ(first->ticket(), cut.ticket);
  EXPECT_NE(second->As<Data::Recorded>(), nullptr);

  Tape fresh(2);
  DataRef earlier = Input();
  Call(fresh, FakeKernel("c"), {Call(fresh, FakeKernel("b"), {earlier, weight}), earlier});
  EXPECT_EQ(Piece(tape.recording(), 0, 2).key, Piece(fresh.recording(), 0, 2).key);
}

TEST(Liveness, FixesWhichResultsAreLiveAtTheCut) {
  Tape tape(1);
  DataRef result = Call(tape, FakeKernel("b"), {Call(tape, FakeKernel("a"), {Input()})});
  Recording recording = tape.Cut(2);
  Liveness liveness(recording);
  result.reset();
  liveness.Start(recording);

  EXPECT_TRUE(liveness.Outlasts(2));
  EXPECT_TRUE(liveness.IsNeededFrom(1, /*node=*/1));
  EXPECT_FALSE(liveness.IsNeededFrom(1, /*node=*/2));
  EXPECT_FALSE(liveness.IsNeededFrom(0, /*node=*/1));
}

std::vector<int> AliasesOfTwoUpdates(int64_t size, std::vector<bool> demanded) {
  Tape tape(1);
  KernelRef update = FakeKernel("add_", {size}, /*reuses=*/0);
  Call(tape, update, {Call(tape, update, {Input({size})})});
  return execute::ChooseAliases(Piece(tape.recording(), 0, 2),
                                {std::move(demanded), {false, false}});
}

TEST(Donation, GivesAnInputsBufferToItsLastDemandedUpdate) {
  EXPECT_EQ(AliasesOfTwoUpdates(1 << 20, {true, true}), (std::vector{-1, 0}));
  EXPECT_EQ(AliasesOfTwoUpdates(1 << 20, {true, false}), (std::vector{0, -1}));
}

TEST(Donation, SparesSmallArrays) {
  EXPECT_EQ(AliasesOfTwoUpdates(16, {true, true}), (std::vector{-1, -1}));
}

}  // namespace
}  // namespace torch_tpu::unit
