// Rounding to a grid of integers and back, as in quantization-aware training.

#include "lower/common.h"

namespace torch_tpu::lower {
namespace {

// The numbers (level - zero_point) * scale, for the levels from `low` to `high`.
struct Grid {
  Value scale, zero_point;
  int64_t low, high;

  Value InSteps(const Value& x) const { return x * ExactDivide(FullLike(scale, 1), scale); }
  Value Holds(const Value& level) const { return (level >= low) & (level <= high); }
  // As on the CPU, NaN gets the lowest level.
  Value Clamped(const Value& level) const {
    return Select(IsNan(level), low, Clamp(level, low, high));
  }
  Value NumberAt(const Value& level) const { return (Clamped(level) - zero_point) * scale; }
};

// `scale` and `zero_point` have one element, or one for each position along `axis`.
Grid GridFor(const Value& x, const Value& scale, const Value& zero_point,
             std::optional<int64_t> axis, int64_t low, int64_t high) {
  TPU_REQUIRE(low <= high && (!axis || (*axis >= 0 && *axis < x.rank())));
  auto spread = [&](const Value& parameter) {
    TPU_REQUIRE(axis ? parameter.shape() == Dims{x.size(*axis)} : parameter.numel() == 1);
    Value wide = Convert(parameter, WideDType(x.dtype()));
    return axis ? Along(wide, *axis, x.rank()) : Reshape(wide, {});
  };
  return {spread(scale), spread(zero_point), low, high};
}

// The second result tells which elements were in range, and so get a gradient.
Values Snap(const Value& x, const Grid& grid, const Value& level) {
  return {Convert(grid.NumberAt(level), x.dtype()), grid.Holds(level)};
}

Values Snap(const Value& x, const Grid& grid) {
  return Snap(x, grid, Round(grid.InSteps(Widen(x))) + grid.zero_point);
}

Value IsOn(const Value& flag) { return Reshape(NotEqual(flag, 0), {}); }

Values SnapIf(const Value& flag, const Value& x, const Grid& grid) {
  Values snapped = Snap(x, grid);
  return {Select(IsOn(flag), snapped[0], x), snapped[1] | ~IsOn(flag)};
}

Values SnapPerTensor(const Value& x, const RuntimeScalar& scale, const RuntimeScalar& zero_point,
                     int64_t low, int64_t high) {
  CheckRange(zero_point, low, high, "`zero_point` must be between `quant_min` and `quant_max`.");
  return Snap(x, GridFor(x, Convert(scale, DType::Float), zero_point, {}, low, high));
}

Values SnapPerChannel(const Value& x, const Value& scale, const Value& zero_point, int64_t axis,
                      int64_t low, int64_t high) {
  Grid grid = GridFor(x, scale, zero_point, axis, low, high);
  // A zero point that is a float need not be whole, and is added before the rounding.
  if (IsFloat(zero_point)) return Snap(x, grid, Round(grid.InSteps(Widen(x)) + grid.zero_point));
  CheckRange(zero_point, low, high, "`zero_point` must be between `quant_min` and `quant_max`.");
  return Snap(x, grid);
}

Grid WithWholeZeroPoint(Grid grid) {
  grid.zero_point = grid.Clamped(Round(grid.zero_point));
  return grid;
}

// Returns the gradients of `x`, and of the grid's scale and zero point.
Values LearnedGridBackward(const Value& narrow_grad, const Value& narrow_x, const Grid& grid,
                           double factor) {
  Value grad = Widen(narrow_grad);
  Value x = Widen(narrow_x);
  Value level = Round(grid.InSteps(x) + grid.zero_point);
  Value is_inside = grid.Holds(level);
  Value by_scale = Select(is_inside, grid.InSteps(grid.NumberAt(level) - x),
                          grid.Clamped(level) - grid.zero_point);
  auto total = [&](const Value& slope) {
    return Flatten(SumTo(grad * slope * factor, grid.scale.shape()));
  };
  return {Convert(Select(is_inside, grad, 0), narrow_x.dtype()), total(by_scale),
          total(Select(is_inside, 0, -grid.scale))};
}

// Returns the scale and the zero point of a grid that covers both ends and zero.
Values ChooseGrid(Value least, Value greatest, int64_t low, int64_t high, bool is_symmetric) {
  constexpr double kLeastScale = 6.1e-5;
  least = Minimum(least, 0);
  greatest = Maximum(greatest, 0);
  Value is_centred = (least < 0) & (greatest > 0) & Constant(is_symmetric, DType::Bool);
  int64_t half = (high - low) / 2;
  Value scale = Select(is_centred, Maximum(-least / (half + 1), greatest / half),
                       (greatest - least) / (high - low));
  scale = Select(1 / scale < kInfinity, scale, 0.1);
  Value zero_point = Select(is_centred, static_cast<double>(low + high) / 2, low - least / scale);
  return {Maximum(scale, kLeastScale), Round(Clamp(zero_point, low, high))};
}

// Moves the running ends towards those of `x`, chooses a grid for them, and rounds `x` to it.
Values ObserveAndSnap(const Value& x, const Value& observes, const Value& snaps, Value least,
                      Value greatest, const Value& scale, const Value& zero_point, double weight,
                      int64_t low, int64_t high, std::optional<int64_t> axis, bool is_symmetric) {
  Dims others = axis ? OtherDims({*axis}, x.rank()) : AllDims(x);
  auto averaged = [&](const Value& running, const Value& end) {
    Value seen = Reshape(Convert(end, running.dtype()), running.shape());
    Value moved = Select(IsInf(running), seen, running + weight * (seen - running));
    return Select(IsOn(observes), moved, running);
  };
  least = averaged(least, Min(x, others));
  greatest = averaged(greatest, Max(x, others));

  Values chosen = ChooseGrid(least, greatest, low, high, is_symmetric);
  auto updated = [&](const Value& old, const Value& value) {
    return Select(IsOn(snaps), Reshape(Convert(value, old.dtype()), old.shape()), old);
  };
  chosen = {updated(scale, chosen[0]), updated(zero_point, chosen[1])};
  Values snapped = SnapIf(snaps, x, GridFor(x, chosen[0], chosen[1], axis, low, high));
  return {snapped[0], snapped[1], least, greatest, chosen[0], chosen[1]};
}

const Traits kKeepsStrides = {.strides = Strides::kLikeFirst};

const Table kOps = {
    {"fake_quantize_per_tensor_affine_cachemask", kFloats, SnapPerTensor, kKeepsStrides},
    {"_fake_quantize_per_tensor_affine_cachemask_tensor_qparams", kFloats,
     [](Value x, Value scale, Value zero_point, Value flag, int64_t low, int64_t high) {
       return SnapIf(flag, x, GridFor(x, scale, zero_point, {}, low, high));
     },
     kKeepsStrides},
    {"fake_quantize_per_channel_affine_cachemask", kFloats, SnapPerChannel, kKeepsStrides},
    {"_fake_quantize_learnable_per_tensor_affine", kFloats,
     [](Value x, Value scale, Value zero_point, int64_t low, int64_t high) {
       return Snap(x, WithWholeZeroPoint(GridFor(x, scale, zero_point, {}, low, high)))[0];
     },
     kKeepsStrides},
    {"_fake_quantize_learnable_per_channel_affine", kFloats,
     [](Value x, Value scale, Value zero_point, int64_t axis, int64_t low, int64_t high) {
       return Snap(x, WithWholeZeroPoint(GridFor(x, scale, zero_point, axis, low, high)))[0];
     },
     kKeepsStrides},
    {"_fake_quantize_learnable_per_tensor_affine_backward", kFloats,
     [](Value grad, Value x, Value scale, Value zero_point, int64_t low, int64_t high,
        double factor) {
       Grid grid = WithWholeZeroPoint(GridFor(x, scale, zero_point, {}, low, high));
       return LearnedGridBackward(grad, x, grid, factor);
     }},
    {"_fake_quantize_learnable_per_channel_affine_backward", kFloats,
     [](Value grad, Value x, Value scale, Value zero_point, int64_t axis, int64_t low, int64_t high,
        double factor) {
       Grid grid = WithWholeZeroPoint(GridFor(x, scale, zero_point, axis, low, high));
       return LearnedGridBackward(grad, x, grid, factor);
     }},
    {"observe_and_fake_quantize(Tensor self, Tensor observes, Tensor snaps, Tensor(a!) least, "
     "Tensor(b!) greatest, Tensor(c!) scale, Tensor(d!) zero_point, float weight, int low, "
     "int high, int? axis, bool is_symmetric) -> (Tensor, Tensor)",
     kFloats, ObserveAndSnap},
};

}  // namespace
}  // namespace torch_tpu::lower
