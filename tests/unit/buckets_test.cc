#include "padding/buckets.h"

#include <gtest/gtest.h>

#include <set>
#include <tuple>

#include "padding/padding.h"

namespace torch_tpu::unit {
namespace {

using padding::Axis;

TEST(Buckets, AreTheDocumentedOnes) {
  std::set<int64_t> buckets;
  for (int64_t size = 1; size <= 2048; ++size) buckets.insert(padding::FineBucket(size));
  EXPECT_EQ(buckets, (std::set<int64_t>{1, 2, 4, 8, 16, 32, 64, 128, 256, 384, 512, 640, 768, 896,
                                        1024, 1280, 1536, 1792, 2048}));
  for (auto [size, medium, wide] :
       {std::tuple{2, 8, 8}, {9, 32, 128}, {33, 128, 128}, {129, 256, 256}}) {
    EXPECT_EQ(padding::MediumBucket(size), medium);
    EXPECT_EQ(padding::WideBucket(size), wide);
  }
  EXPECT_EQ(padding::CoarseBucket(3), 512);
  EXPECT_EQ(padding::CoarseBucket(513), 1024);
}

TEST(Buckets, HoldTheirSizeAndWasteLittle) {
  for (int64_t size = 1; size < 100000; ++size) {
    int64_t bucket = padding::FineBucket(size);
    ASSERT_GE(bucket, size);
    ASSERT_EQ(padding::FineBucket(bucket), bucket);
    ASSERT_LT((bucket - size) * (size > 512 ? 5 : 2), bucket);
  }
}

TEST(Layout, SplitsAFlattenedAxisOnlyBetweenItsDynamicFactors) {
  padding::Layout rows{Axis::Fixed(6), Axis::Dynamic(5, 8)};
  Axis flat = padding::Merged(rows);
  EXPECT_EQ(padding::Split(flat, {6, 5}), rows);
  EXPECT_EQ(padding::Bounds(padding::Split(flat, {2, 15}).value_or(rows)), (Dims{2, 24}));
  EXPECT_EQ(padding::Split(flat, {5, 6}), std::nullopt);
}

TEST(Padding, PutsEachRowAtItsBoundOnTheHost) {
  padding::PaddingRef layout =
      padding::PaddingOf({Axis::Dynamic(2, 3), Axis::Dynamic(3, 4)}, DType::Int);
  const std::vector exact{1, 2, 3, 4, 5, 6};
  std::vector<int> padded(12);
  padding::PadOnHost(*layout, exact.data(), padded.data());
  EXPECT_EQ(padded, (std::vector{1, 2, 3, 0, 4, 5, 6, 0, 0, 0, 0, 0}));

  std::vector<int> cropped(6);
  padding::CropOnHost(*layout, padded.data(), cropped.data());
  EXPECT_EQ(cropped, exact);
}

}  // namespace
}  // namespace torch_tpu::unit
