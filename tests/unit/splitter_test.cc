#include "padding_policy/splitter.h"

#include "fakes.h"

namespace torch_tpu::unit {
namespace {

// Returns the pieces of the last of several recordings, in each of which the ops at the `changing`
// places have another shape.
std::vector<int> EndsAfter(int recordings, int length, const std::set<int>& changing) {
  padding_policy::Splitter splitter;
  std::vector<int> ends;
  for (int64_t run = 0; run < recordings; ++run) {
    Tape tape(1);
    for (int i = 0; i < length; ++i) {
      Call(tape, FakeKernel("op", {changing.contains(i) ? 10 + run : 1}), {});
    }
    ends = splitter.Split(tape.recording(), Hash());
  }
  return ends;
}

TEST(Splitter, IsolatesAnOpThatKeepsChanging) {
  EXPECT_EQ(EndsAfter(4, 64, {20}), (std::vector{20, 21, 64}));
}

TEST(Splitter, WaitsOutALoopsFirstSteps) { EXPECT_EQ(EndsAfter(3, 64, {20}), std::vector{64}); }

TEST(Splitter, KeepsNearbyChangingOpsInOnePiece) {
  EXPECT_EQ(EndsAfter(4, 64, {20, 24, 50}), (std::vector{20, 25, 50, 51, 64}));
}

TEST(Splitter, LeavesShortOrMostlyChangingRecordingsWhole) {
  EXPECT_EQ(EndsAfter(9, 31, {15}), std::vector{31});
  Dims most = Range(20, 64);
  EXPECT_EQ(EndsAfter(9, 64, std::set<int>(most.begin(), most.end())), std::vector{64});
}

}  // namespace
}  // namespace torch_tpu::unit
