// Sampling images and volumes at the points of a grid.

#include "lower/common.h"

namespace torch_tpu::lower {
namespace {

enum Interpolation : uint8_t { kLinear, kNearest, kCubic };
enum Padding : uint8_t { kZeros, kBorder, kReflection };

// A quantity, and its derivative with respect to one coordinate of the grid.
struct Dual {
  Value value, slope;
};

Dual Reflect(const Dual& position, double low, double span) {
  if (span == 0) return {FullLike(position.value, 0), ZeroOf(position.value)};
  Value distance = Abs(position.value - low);
  Value is_flipped = Equal(Floor(distance / span) % 2, 1);
  return {Select(is_flipped, span - distance % span, distance % span) + low,
          Select(is_flipped ^ (position.value < low), -position.slope, position.slope)};
}

struct Sampling {
  int64_t interpolation, padding;
  bool align_corners;

  Dual Padded(Dual position, int64_t size) const {
    if (padding == kZeros) return position;
    if (padding == kReflection) {
      position = align_corners ? Reflect(position, 0, size - 1) : Reflect(position, -0.5, size);
    }
    const Value& at = position.value;
    return {Select(at > 0, Minimum(at, size - 1), 0),
            Select((at > 0) & (at < size - 1), position.slope, 0)};
  }

  // Returns the pixels that a coordinate interpolates between, and their weights, along a new first
  // dimension.
  std::pair<Value, Dual> Neighbours(const Value& coordinate, int64_t size) const {
    double half = (align_corners ? size - 1 : size) / 2.0;
    Dual position{Unsqueeze((coordinate + 1) * half - (align_corners ? 0 : 0.5), 0),
                  Constant(half, coordinate.dtype())};
    if (interpolation != kCubic) position = Padded(position, size);
    const auto& [at, slope] = position;
    auto each = [&](const std::vector<double>& numbers) {
      return Along(Vector(numbers, coordinate.dtype()), 0, coordinate.rank() + 1);
    };
    if (interpolation == kNearest) return {Round(at), {FullLike(at, 1), FullLike(at, 0)}};
    if (interpolation == kLinear) {
      Value share = at - Floor(at);
      return {Floor(at) + each({0, 1}),
              {Concat({1 - share, share}, 0), BroadcastTo(slope, at.shape()) * each({-1, 1})}};
    }
    Value pixels = Floor(at) + each({-1, 0, 1, 2});
    Value d = Abs(at - pixels);
    Value weights = Select(d < 1, (1.25 * d - 2.25) * d * d + 1, -0.75 * (d - 1) * Square(d - 2));
    Value slopes = Select(d < 1, (3.75 * d - 4.5) * d, -0.75 * (d - 2) * (3 * d - 4));
    return {Padded({pixels, slope}, size).value, {weights, slopes * slope * each({1, 1, -1, -1})}};
  }
};

// The neighbouring pixels of every point of the grid, as [neighbour, batch, point]. The short
// neighbour dimension must not come last, where a TPU would pad it to 128, and its compiler would
// take minutes to regroup it.
struct Stencil {
  Stencil(const Value& x, const Value& grid, const Sampling& sampling) {
    int64_t count = x.rank() - 2;
    TPU_REQUIRE(grid.rank() == x.rank() && grid.size(-1) == count && grid.size(0) == x.size(0));
    TPU_REQUIRE(grid.dtype() == x.dtype() && Product(Trailing(x.shape(), count)) > 0);
    TPU_REQUIRE(sampling.interpolation != kCubic || count == 2);
    Dims points = {x.size(0), Product(Trailing(Leading(grid.shape(), 1), count))};
    Value coordinates = Reshape(Widen(grid), Join(points, {count}));
    positions = Constant(0, IndexDType(x.numel()), Join({1}, points));
    is_inside = Constant(true, DType::Bool, positions.shape());
    weights = Constant(1, coordinates.dtype(), positions.shape());

    auto cross = [&](const Value& a, const Value& b, const Combine& combine) {
      return Reshape(combine(Unsqueeze(a, 1), Unsqueeze(b, 0)),
                     Join({a.size(0) * b.size(0)}, points));
    };
    // The grid's coordinates are (x, y, z), so the first one indexes the input's last dimension.
    for (int64_t i = 0; i < count; ++i) {
      int64_t size = x.size(-1 - i);
      auto [pixels, shares] = sampling.Neighbours(At(coordinates, 2, i), size);
      Value steps = Convert(pixels, positions.dtype()) * Product(Trailing(x.shape(), i));
      positions = cross(positions, steps, std::plus<>());
      is_inside = cross(is_inside, (pixels >= 0) & (pixels < size), std::bit_and<>());
      for (Value& slope : slopes) slope = cross(slope, shares.value, std::multiplies<>());
      slopes.push_back(cross(weights, shares.slope, std::multiplies<>()));
      weights = cross(weights, shares.value, std::multiplies<>());
    }
    pixels_shape = {x.size(0), Product(Trailing(x.shape(), count)), x.size(1)};
  }

  Values Indices() const {
    return {Iota(positions.shape(), 1, positions.dtype()), Select(is_inside, positions, -1)};
  }

  // Returns the sum of each point's neighbours, weighted by `factors`, as [batch, point, channel].
  Value Mix(const Value& x, const Value& factors) const {
    Value found = Gather(Reshape(MoveDim(Widen(x), 1, -1), pixels_shape), {0, 1}, Indices());
    return Sum(Select(Unsqueeze(is_inside, -1), found, 0) * Unsqueeze(factors, -1), {0});
  }

  Value positions, is_inside, weights;
  Values slopes;  // The derivatives of the weights, one per coordinate.
  Dims pixels_shape;
};

Value GridSample(const Value& x, const Value& grid, int64_t interpolation, int64_t padding,
                 bool align_corners) {
  Stencil stencil(x, grid, {interpolation, padding, align_corners});
  Value mixed = Reshape(stencil.Mix(x, stencil.weights), WithSize(grid.shape(), -1, x.size(1)));
  return Convert(MoveDim(mixed, -1, 1), x.dtype());
}

Values GridSampleBackward(const Value& output_grad, const Value& x, const Value& grid,
                          int64_t interpolation, int64_t padding, bool align_corners) {
  Stencil stencil(x, grid, {interpolation, padding, align_corners});
  Value grad = Reshape(MoveDim(Widen(output_grad), 1, -1),
                       WithSize(stencil.pixels_shape, 1, stencil.weights.size(2)));
  Value of_pixels =
      Scatter(Constant(0, grad.dtype(), stencil.pixels_shape), {0, 1}, stencil.Indices(),
              grad * Unsqueeze(stencil.weights, -1), std::plus<>());
  Values of_grid;
  for (const Value& slope : stencil.slopes)
    of_grid.push_back(Sum(stencil.Mix(x, slope) * grad, {2}));
  return {Convert(Reshape(SwapLastDims(of_pixels), x.shape()), x.dtype()),
          Convert(Reshape(Stack(of_grid, -1), grid.shape()), x.dtype())};
}

const Table kOps = {
    {"grid_sampler_2d grid_sampler_3d", kFloats, GridSample},
    {"grid_sampler_2d_backward grid_sampler_3d_backward", kFloats, GridSampleBackward},
};

}  // namespace
}  // namespace torch_tpu::lower
