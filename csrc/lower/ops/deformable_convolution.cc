// torchvision's convolution whose taps each read the image at a learned offset.

#include "lower/common.h"

namespace torch_tpu::lower {
namespace {

// The places that the taps read. Arrays of places are [image, offset group, tap, output pixel], and
// arrays of samples have the group's channels after that.
class Deformation {
 public:
  // `window` has two strides, two paddings and two dilations.
  Deformation(const Value& input, const Value& weight, const Value& offset, const Dims& window)
      : input_shape_(input.shape()) {
    int64_t taps = weight.size(2) * weight.size(3);
    places_ = {input.size(0), offset.size(1) / (2 * taps), taps, offset.size(2) * offset.size(3)};
    pixels_ = MoveDim(Reshape(input, Join({places_[0], places_[1], input.size(1) / places_[1]},
                                          Trailing(input.shape(), 2))),
                      2, 4);
    Value pairs = Reshape(Widen(offset), {places_[0], places_[1], taps, 2, places_[3]});
    auto along = [&](int64_t axis, const Value& tap, const Value& pixel) {
      Value plain = pixel * window[axis] - window[2 + axis] + tap * window[4 + axis];
      return Convert(plain, pairs.dtype()) + At(pairs, 3, axis);
    };
    Value tap = Iota(places_, 2);
    Value pixel = Iota(places_, 3);
    y_ = along(0, tap / weight.size(3), pixel / offset.size(3));
    x_ = along(1, tap % weight.size(3), pixel % offset.size(3));
  }

  // One of the four pixels around each place. Outside the image, all three factors are zero.
  struct Corner {
    Values indices;
    Value weight, slope_in_y, slope_in_x;
  };

  std::vector<Corner> Corners() const {
    std::vector<Corner> corners;
    for (int down : {0, 1}) {
      for (int right : {0, 1}) {
        Value row = Floor(y_) + down;
        Value column = Floor(x_) + right;
        Value is_inside =
            (row >= 0) & (row < input_shape_[2]) & (column >= 0) & (column < input_shape_[3]);
        auto factor = [&](const Value& x) { return Unsqueeze(Select(is_inside, x, 0), 4); };
        auto index = [&](const Value& x) { return Convert(Select(is_inside, x, 0), DType::Int); };
        Value of_row = 1 - Abs(y_ - row);
        Value of_column = 1 - Abs(x_ - column);
        corners.push_back({{Iota(places_, 0), Iota(places_, 1), index(row), index(column)},
                           factor(of_row * of_column),
                           factor(down ? of_column : -of_column),
                           factor(right ? of_row : -of_row)});
      }
    }
    return corners;
  }

  // Sums the corners' pixels, each times one of its factors.
  Value Sample(Value Corner::* factor) const {
    Value sum;
    for (const Corner& corner : Corners()) {
      Value term = Widen(Gather(pixels_, {0, 1, 2, 3}, corner.indices)) * (corner.*factor);
      sum = sum.defined() ? sum + term : term;
    }
    return sum;
  }

  Value InputGradient(const Value& of_samples) const {
    Value sums = Constant(0, of_samples.dtype(), pixels_.shape());
    for (const Corner& corner : Corners())
      sums = Scatter(sums, {0, 1, 2, 3}, corner.indices, of_samples * corner.weight, std::plus<>());
    return Reshape(MoveDim(sums, 4, 2), input_shape_);
  }

  Value Masked(const Value& samples, const Optional& mask) const {
    return mask ? samples * Reshape(Widen(*mask), Join(places_, {1})) : samples;
  }

  // Columns are [weight group, image, channel x tap, output pixel].
  Value AsColumns(const Value& samples, int64_t groups) const {
    Dims shape = {places_[0], groups, input_shape_[1] / groups * places_[2], places_[3]};
    return MoveDim(Reshape(MoveDim(samples, 4, 2), shape), 1, 0);
  }

  Value AsSamples(const Value& columns) const {
    Dims shape = {places_[0], places_[1], pixels_.size(4), places_[2], places_[3]};
    return MoveDim(Reshape(MoveDim(columns, 0, 1), shape), 2, 4);
  }

 private:
  Dims input_shape_, places_;
  Value pixels_, y_, x_;
};

// Returns the weight as [group, output channel, channel x tap].
Value WeightByGroup(const Value& input, const Value& weight) {
  int64_t groups = input.size(1) / weight.size(1);
  return Reshape(weight, {groups, weight.size(0) / groups, weight.numel() / weight.size(0)});
}

Value DeformedConvolution(const Value& input, const Value& weight, const Value& offset,
                          const Optional& mask, const Value& bias, const Dims& window) {
  Deformation taps(input, weight, offset, window);
  Value matrices = WeightByGroup(input, weight);
  Value samples = taps.Masked(taps.Sample(&Deformation::Corner::weight), mask);
  Value columns = Convert(taps.AsColumns(samples, matrices.size(0)), input.dtype());
  Value out = MoveDim(Contract(matrices, {{0}, {2}}, columns, {{0}, {2}}), 2, 0);
  out = Reshape(out, WithSize(offset.shape(), 1, weight.size(0)));
  return Convert(out + Along(Widen(bias), 1, 4), input.dtype());
}

// Returns the gradients of the input, the weight, the offset, the mask and the bias.
Values DeformedConvolutionBackward(const Value& grad, const Value& input, const Value& weight,
                                   const Value& offset, const Optional& mask, const Dims& window) {
  using Corner = Deformation::Corner;
  Deformation taps(input, weight, offset, window);
  Value matrices = WeightByGroup(input, weight);
  Value by_group = Reshape(
      grad, {grad.size(0), matrices.size(0), matrices.size(1), grad.size(2) * grad.size(3)});
  Value samples = taps.Sample(&Corner::weight);
  Value columns =
      Convert(taps.AsColumns(taps.Masked(samples, mask), matrices.size(0)), grad.dtype());
  Value of_weight = Contract(by_group, {{1}, {0, 3}}, columns, {{0}, {1, 3}});

  Value of_columns = MoveDim(Contract(matrices, {{0}, {1}}, by_group, {{1}, {2}}), 2, 1);
  Value of_masked = taps.AsSamples(of_columns);
  Value of_samples = taps.Masked(of_masked, mask);
  auto of_place = [&](Value Corner::* slope) { return Sum(of_samples * taps.Sample(slope), {4}); };
  Value of_offset = Stack({of_place(&Corner::slope_in_y), of_place(&Corner::slope_in_x)}, 3);
  Value of_mask = mask ? Reshape(Sum(of_masked * samples, {4}), mask->shape()) : Value{};
  return Narrowed({taps.InputGradient(of_samples), Reshape(of_weight, weight.shape()),
                   Reshape(of_offset, offset.shape()), of_mask, Sum(Widen(grad), {0, 2, 3})},
                  grad.dtype());
}

const Table kOps = {
    {"deform_conv2d(Tensor input, Tensor weight, Tensor offset, Tensor? mask, Tensor bias, "
     "int[] window) -> Tensor",
     kFloats, DeformedConvolution},
    {"deform_conv2d_backward(Tensor grad, Tensor input, Tensor weight, Tensor offset, "
     "Tensor? mask, int[] window) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
     kFloats, DeformedConvolutionBackward},
};

}  // namespace
}  // namespace torch_tpu::lower
