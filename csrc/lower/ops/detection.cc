// torchvision's ops on boxes, whose corners are x1, y1, x2, y2.

#include <cmath>

#include "lower/common.h"

namespace torch_tpu::lower {
namespace {

Value Overlaps(const Value& boxes, const Value& box) {
  auto area = [](const Value& b) {
    return (At(b, 1, 2) - At(b, 1, 0)) * (At(b, 1, 3) - At(b, 1, 1));
  };
  Value lows = Maximum(boxes, box);
  Value highs = Minimum(boxes, box);
  auto side = [&](int64_t i) { return Maximum(At(highs, 1, i + 2) - At(lows, 1, i), 0); };
  Value common = side(0) * side(1);
  return common / (area(box) + area(boxes) - common);
}

// Takes boxes in the order of their scores, and returns which ones non-maximum suppression keeps.
// The loop has a round for each of those.
Value Survivors(const Value& sorted_boxes, double threshold) {
  TPU_REQUIRE(sorted_boxes.rank() == 2 && sorted_boxes.size(1) == 4);
  Value wide = Widen(sorted_boxes);
  // The CPU compares in double precision.
  if (auto narrow = static_cast<float>(threshold);
      wide.dtype() == DType::Float && narrow > threshold)
    threshold = std::nextafter(narrow, -1.0F);
  enum : uint8_t { kOpen, kKept, kBoxes };
  auto keep_first = [&](const Values& state) -> Values {
    Value positions = Iota(state[kOpen].shape(), 0);
    Value is_first =
        Equal(positions, Min(Select(state[kOpen], positions, Highest(DType::Int)), {0}));
    Value box = Sum(Select(Unsqueeze(is_first, 1), state[kBoxes], 0), {0}, kKeepDims);
    Value is_suppressed = Overlaps(state[kBoxes], box) > threshold;
    return {state[kOpen] & ~is_first & ~is_suppressed, state[kKept] | is_first, state[kBoxes]};
  };
  Value all = Constant(true, DType::Bool, {wide.size(0)});
  return While({all, ~all, wide}, [](const Values& state) { return Max(state[kOpen], {0}); },
               keep_first, {.takes_padding = true})[kKept];
}

struct Alignment {
  double spatial_scale;
  int64_t sampling_ratio;
  bool is_aligned;
};

// A row or a column of the image, with its share in each bin's sample. Both are [box, bin].
struct Share {
  Value pixel, weight;
};

// The bins of all boxes along one axis of the image.
class Bins {
 public:
  Bins(const Value& low, const Value& high, int64_t count, int64_t pixels, const Alignment& how)
      : pixels_(pixels) {
    auto scaled = [&](const Value& x) {
      return Unsqueeze(x, 1) * how.spatial_scale - (how.is_aligned ? 0.5 : 0);
    };
    Value length = scaled(high) - scaled(low);
    size_ = ExactDivide(how.is_aligned ? length : Maximum(length, 1), FullLike(length, count));
    starts_ = scaled(low) + Iota({low.size(0), count}, 1, low.dtype()) * size_;
    samples_ = how.sampling_ratio > 0 ? FullLike(size_, how.sampling_ratio) : Ceil(size_);
    CheckAll(samples_ < 1 << 15, "roi_align got a box that is not finite, or far too large");
  }

  Value MostSamples() const {
    return Convert(Max(Select((samples_ > 0) & (samples_ < 1 << 15), samples_, 1), {0, 1}),
                   DType::Int);
  }

  // Returns the two pixels between which each bin's sample of this number lies.
  std::array<Share, 2> Around(const Value& sample) const {
    Value number = Convert(sample, size_.dtype());
    Value place = starts_ + (number + 0.5) * size_ / samples_;
    Value counts = (number < samples_) & (place >= -1) & (place <= pixels_);
    place = Clamp(place, 0, pixels_ - 1);
    Value before = Convert(Floor(place), DType::Int);
    Value fraction = place - Floor(place);
    return {Share{before, Select(counts, (1 - fraction) / samples_, 0)},
            Share{Minimum(before + 1, pixels_ - 1), Select(counts, fraction / samples_, 0)}};
  }

 private:
  int64_t pixels_;
  Value size_, starts_, samples_;
};

// Gets the indices into [image, row, column], and weights of [box, bin, bin, 1].
using VisitPixels = std::function<Value(const Value& state, const Values& indices, const Value&)>;

// Threads `state` through the pixels that the bins take their samples from.
Value FoldSamples(const Value& state, const Value& rois, const Dims& images, const Dims& bins,
                  const Alignment& how, const VisitPixels& visit) {
  TPU_REQUIRE(rois.rank() == 2 && rois.size(1) == 5 && images.size() == 4);
  if (rois.numel() == 0) return state;
  auto field = [&](int64_t i) { return Convert(At(rois, 1, i), state.dtype()); };
  Value image = CheckedIndex(Convert(field(0), DType::Long), images[0]);
  image = Reshape(Convert(image, DType::Int), {rois.size(0), 1, 1});
  Bins rows(field(2), field(4), bins[0], images[2], how);
  Bins columns(field(1), field(3), bins[1], images[3], how);
  Value across = columns.MostSamples();
  Value rounds = rows.MostSamples() * across;
  auto round = [&](const Values& s) -> Values {
    Value next = s[1];
    for (const Share& row : rows.Around(s[0] / across)) {
      for (const Share& column : columns.Around(s[0] % across)) {
        next = visit(next, {image, Unsqueeze(row.pixel, 2), Unsqueeze(column.pixel, 1)},
                     Unsqueeze(Unsqueeze(row.weight, 2) * Unsqueeze(column.weight, 1), 3));
      }
    }
    return {s[0] + 1, next};
  };
  return While(
      {Constant(0, DType::Int), state}, [&](const Values& s) { return s[0] < rounds; }, round)[1];
}

// A sample that does not count must not bring in an infinite pixel.
Value Weighted(const Value& x, const Value& weight) { return Select(weight > 0, x * weight, 0); }

Value RoiAlign(const Value& input, const Value& rois, double spatial_scale, int64_t height,
               int64_t width, int64_t sampling_ratio, bool is_aligned) {
  Value pixels = MoveDim(input, 1, 3);
  Value zeros = Constant(0, WideDType(input.dtype()), {rois.size(0), height, width, input.size(1)});
  auto add = [&](const Value& sums, const Values& indices, const Value& weight) {
    return sums + Weighted(Widen(Gather(pixels, {0, 1, 2}, indices)), weight);
  };
  Value pooled = FoldSamples(zeros, rois, input.shape(), {height, width},
                             {spatial_scale, sampling_ratio, is_aligned}, add);
  return Convert(MoveDim(pooled, 3, 1), input.dtype());
}

Value RoiAlignBackward(const Value& grad, const Value& rois, double spatial_scale,
                       const Dims& shape, int64_t sampling_ratio, bool is_aligned) {
  Value by_bin = Widen(MoveDim(grad, 1, 3));
  auto add = [&](const Value& sums, const Values& indices, const Value& weight) {
    return Scatter(sums, {0, 1, 2}, indices, Weighted(by_bin, weight), std::plus<>());
  };
  Value sums =
      FoldSamples(Constant(0, by_bin.dtype(), Pick(shape, {0, 2, 3, 1})), rois, shape,
                  Trailing(grad.shape(), 2), {spatial_scale, sampling_ratio, is_aligned}, add);
  return Convert(MoveDim(sums, 3, 1), grad.dtype());
}

const Table kOps = {
    {"nms(Tensor sorted_boxes, float threshold) -> Tensor", kFloats, Survivors},
    {"roi_align(Tensor input, Tensor rois, float spatial_scale, int height, int width, "
     "int sampling_ratio, bool is_aligned) -> Tensor",
     kFloats, RoiAlign},
    {"roi_align_backward(Tensor grad, Tensor rois, float spatial_scale, int[] shape, "
     "int sampling_ratio, bool is_aligned) -> Tensor",
     kFloats, RoiAlignBackward},
};

}  // namespace
}  // namespace torch_tpu::lower
