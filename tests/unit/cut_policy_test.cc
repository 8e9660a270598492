#include "tape/cut_policy.h"

#include "fakes.h"

namespace torch_tpu::unit {
namespace {

constexpr int64_t kMemoryBytes = int64_t{16} << 30;

// Records ops as the recorder does, and notes the lengths of the recordings that are cut.
struct Stream {
  DataRef Record(const KernelRef& kernel, const std::vector<DataRef>& arguments,
                 Phase phase = Phase::kOther) {
    DataRef result = Call(tape, kernel, arguments, phase);
    if (auto cut = policy.OnOp(tape.recording())) Cut(cut->count);
    return result;
  }

  DataRef Upload(const Dims& shape) {
    if (auto cut = policy.OnUpload(tape.recording(), {shape}, kMemoryBytes)) Cut(cut->count);
    return Input(shape);
  }

  // Returns whether the event has been heeded.
  bool Report(const CutEvent& event) {
    std::optional<int> count = policy.OnEvent(event, tape.recording(), kMemoryBytes);
    if (count > 0) Cut(count.value_or(0));
    return count.has_value();
  }

  void Cut(int count) {
    latest = tape.Cut(count);
    policy.OnCut(latest);
    cuts.push_back(count);
  }

  Recording latest;
  Tape tape{1};
  CutPolicy policy;
  std::vector<int> cuts;
};

// Each round has 300 different ops, on 100 weights, and costs too little to be a block.
std::vector<int> CutsOfALoop(const std::vector<int64_t>& lengths) {
  Stream stream;
  std::vector<DataRef> weights(100);
  std::ranges::generate(weights, [] { return Input(); });
  for (int64_t length : lengths) {
    DataRef x = Input({length});
    for (int layer = 0; const DataRef& weight : weights) {
      x = stream.Record(FakeKernel("mm", {length}), {x, weight});
      x = stream.Record(FakeKernel("relu", {length}), {x});
      x = stream.Record(FakeKernel(std::to_string(layer++), {length}), {x});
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
    for (int64_t width = 1; const DataRef& weight : weights) {
      x = stream.Record(FakeKernel("mm", {width++}), {x, weight}, phase);
    }
  }
  EXPECT_TRUE(stream.cuts.empty());
}

TEST(CutPolicy, CutsALoopWithoutWeightsAtItsFirstOp) {
  Stream stream;
  DataRef x = Input();
  for (int64_t round = 0; round < 1400; ++round) {
    for (const char* name : {"sin", "cos", "abs"})
      x = stream.Record(FakeKernel(name, {round}), {x});
  }
  EXPECT_EQ(stream.cuts, std::vector{4098});
}

TEST(CutPolicy, CutsADeepModelOnlyBetweenItsLayers) {
  for (int64_t length : {900, 1000}) {
    Stream stream;
    DataRef mask = Input();
    DataRef x = stream.Record(FakeKernel("embedding", {length}), {Input()});
    for (int layer = 0; layer < 60; ++layer) {
      DataRef y = x;
      for (int op = 0; op < 49; ++op) {
        y = stream.Record(FakeKernel(std::to_string(op), {length}, -1, 5), {y, mask});
      }
      x = stream.Record(FakeKernel("add", {length}), {x, y});
    }
    EXPECT_EQ(stream.cuts, (std::vector{951, 950, 950}));
    EXPECT_EQ(stream.latest.ends.size(), 19);
  }
}

TEST(CutPolicy, FinishesOneParameterOfAnOptimizerBeforeTheNext) {
  Stream stream;
  std::vector<DataRef> states(2000);
  std::ranges::generate(states, [] { return Input(); });
  std::vector terms = {FakeKernel("lerp"), FakeKernel("sqrt"), FakeKernel("addcdiv")};
  for (const KernelRef& term : terms) {
    for (DataRef& state : states) state = stream.Record(term, {state}, Phase::kOptimizer);
  }
  stream.Report(CutReason::kOptimizerSteps);
  ASSERT_EQ(stream.cuts, std::vector{6000});
  for (int i = 0; i < 6000; ++i) ASSERT_EQ(stream.latest.nodes[i].kernel, terms[i % 3]);
}

// Each step has one op in each of its three phases.
std::vector<int> CutsOfSteps(const std::vector<int64_t>& lengths, bool keeps_gradients) {
  Stream stream;
  DataRef weight = Input();
  DataRef kept;
  for (int64_t length : lengths) {
    DataRef loss = stream.Record(FakeKernel("mm", {length}), {stream.Upload({length}), weight});
    DataRef gradient = stream.Record(FakeKernel("grad"), {loss}, Phase::kBackward);
    stream.Report(CutReason::kBackwardEnds);
    weight = stream.Record(FakeKernel("update"), {weight, gradient}, Phase::kOptimizer);
    stream.Report(CutReason::kOptimizerSteps);
    if (keeps_gradients) kept = gradient;
  }
  return stream.cuts;
}

TEST(CutPolicy, JoinsASmallStepFromItsSecondRun) {
  // The fourth step has a smaller batch, and the sixth is still on the tape.
  EXPECT_EQ(CutsOfSteps({8, 8, 8, 5, 8, 8}, false), (std::vector{2, 1, 3, 3, 2, 1, 3}));
}

TEST(CutPolicy, JoinsNoStepsThatAreLargeOrKeepChanging) {
  const std::vector expected{2, 1, 2, 1, 2, 1};
  EXPECT_EQ(CutsOfSteps({8, 9, 8}, false), expected);
  EXPECT_EQ(CutsOfSteps(std::vector<int64_t>(3, kMemoryBytes / 16), false), expected);
}

TEST(CutPolicy, StopsPuttingOffCutsIfTheGradientsOutliveTheStep) {
  EXPECT_EQ(CutsOfSteps({8, 8, 8}, true), (std::vector{2, 1, 3, 2, 1}));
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
  Stream stream;
  EXPECT_FALSE(stream.Report({CutReason::kForwardGraphEnds, 1}));
  EXPECT_TRUE(stream.Report({CutReason::kBackwardGraphBegins, 2}));
  EXPECT_FALSE(stream.Report({CutReason::kBackwardGraphBegins, 1}));
  EXPECT_TRUE(stream.Report({CutReason::kGraphEnds, 1}));
  EXPECT_TRUE(stream.Report({CutReason::kBackwardGraphBegins, 1}));
}

}  // namespace
}  // namespace torch_tpu::unit
