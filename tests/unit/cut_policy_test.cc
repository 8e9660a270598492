#include "tape/cut_policy.h"

#include "fakes.h"

namespace torch_tpu::unit {
namespace {

// Records ops as the recorder does, and notes the lengths of the recordings that are cut.
struct Stream {
  DataRef Record(const KernelRef& kernel, const std::vector<DataRef>& arguments,
                 Phase phase = Phase::kOther) {
    DataRef result = Call(tape, kernel, arguments, phase);
    if (policy.OnOp(tape.recording())) Cut(tape.size() - 1);
    return result;
  }

  DataRef Upload(const Dims& shape) {
    if (policy.OnUpload(tape.recording(), {shape})) Cut(tape.size());
    return Input(shape);
  }

  void Cut(int count) {
    cuts.push_back(tape.Cut(count).node_count());
    policy.Restart();
  }

  Tape tape{1};
  CutPolicy policy;
  std::vector<int> cuts;
};

// Each round has 300 ops, in 100 layers with weights of their own.
std::vector<int> CutsOfALoop(const std::vector<int64_t>& lengths) {
  Stream stream;
  std::vector<DataRef> weights(100);
  std::ranges::generate(weights, [] { return Input(); });
  for (int64_t length : lengths) {
    DataRef x = Input({length});
    for (const DataRef& weight : weights) {
      x = stream.Record(FakeKernel("mm", {length}), {x, weight});
      x = stream.Record(FakeKernel("relu", {length}), {x});
      x = stream.Record(FakeKernel("norm", {length}), {x});
    }
  }
  return stream.cuts;
}

TEST(CutPolicy, CutsALongLoopBetweenItsRounds) {
  EXPECT_EQ(CutsOfALoop(std::vector<int64_t>(9, 64)), (std::vector{1200, 1200}));
}

TEST(CutPolicy, CutsALoopInTheSamePlacesWhenItsShapesChange) {
  EXPECT_EQ(CutsOfALoop({60, 61, 50, 33, 47, 64, 35, 36, 59}), (std::vector{1200, 1200}));
}

TEST(CutPolicy, TakesNeitherLayersNorABackwardPassForALoop) {
  Stream stream;
  std::vector<DataRef> weights(2000);
  std::ranges::generate(weights, [] { return Input(); });
  DataRef x = Input();
  for (Phase phase : {Phase::kOther, Phase::kBackward}) {
    for (const DataRef& weight : weights) x = stream.Record(FakeKernel("mm"), {x, weight}, phase);
  }
  EXPECT_TRUE(stream.cuts.empty());
}

TEST(CutPolicy, CutsALoopWithoutWeightsAtItsFirstOp) {
  Stream stream;
  DataRef x = Input();
  for (int round = 0; round < 1400; ++round) {
    for (const char* name : {"sin", "cos", "abs"}) x = stream.Record(FakeKernel(name), {x});
  }
  EXPECT_EQ(stream.cuts, std::vector{4098});
}

TEST(CutPolicy, CutsOpsThatNeverRepeatAtTheLimit) {
  Stream stream;
  DataRef x = Input();
  for (int i = 0; i <= CutPolicy::kMostOps; ++i) {
    x = stream.Record(FakeKernel(std::to_string(i)), {x});
  }
  EXPECT_EQ(stream.cuts, std::vector{CutPolicy::kMostOps});
}

std::vector<int> CutsOfUploads(int64_t rows, bool keeps_uploads) {
  Stream stream;
  std::vector<DataRef> kept;
  for (int round = 0; round < 25; ++round) {
    DataRef batch = stream.Upload({rows, 8192});
    stream.Record(FakeKernel("sum"), {batch});
    if (keeps_uploads) kept.push_back(batch);
  }
  return stream.cuts;
}

TEST(CutPolicy, CountsUploadsByTheirBucketsWhetherOrNotTheyLive) {
  // The bucket of 1,024 rows has 32 MiB. The first upload comes before any op, and does not count.
  const std::vector expected{10, 10};
  EXPECT_EQ(CutsOfUploads(1024, /*keeps_uploads=*/false), expected);
  EXPECT_EQ(CutsOfUploads(900, /*keeps_uploads=*/false), expected);
  EXPECT_EQ(CutsOfUploads(960, /*keeps_uploads=*/true), expected);
}

TEST(CutPolicy, DoesNotCountAModelThatIsUploadedBeforeItsFirstOp) {
  Stream stream;
  std::vector<DataRef> weights(20);
  std::ranges::generate(weights, [&] { return stream.Upload({8192, 8192}); });
  for (const DataRef& weight : weights) stream.Record(FakeKernel("mm"), {weight});
  stream.Upload({8});
  EXPECT_TRUE(stream.cuts.empty());
}

TEST(CutPolicy, JoinsABackwardGraphOnlyToItsOwnForwardGraph) {
  CutPolicy policy;
  EXPECT_FALSE(policy.OnEvent({CutReason::kForwardGraphEnds, 1}));
  EXPECT_TRUE(policy.OnEvent({CutReason::kBackwardGraphBegins, 2}));
  EXPECT_FALSE(policy.OnEvent({CutReason::kBackwardGraphBegins, 1}));
  EXPECT_TRUE(policy.OnEvent({CutReason::kGraphEnds, 1}));
  EXPECT_TRUE(policy.OnEvent({CutReason::kBackwardGraphBegins, 1}));
}

}  // namespace
}  // namespace torch_tpu::unit
