// Resizing images and volumes.

#include <numbers>

#include "lower/common.h"
#include "lower/taps.h"

namespace torch_tpu::lower {
namespace {

using Scale = std::optional<double>;

// One spatial dimension of a resizing.
struct Axis {
  int64_t inputs;
  int64_t outputs;
  bool align_corners;
  Scale scale;
  // True for a small 2-D result. For those, the CPU's nearest kernel ignores `scale` if the size
  // stays the same or doubles.
  bool is_small_image;

  // The distance between two neighbouring outputs, in input pixels.
  double Step() const {
    if (align_corners) return outputs > 1 ? static_cast<double>(inputs - 1) / (outputs - 1) : 0;
    return scale.value_or(0) > 0 ? 1 / scale.value_or(1) : static_cast<double>(inputs) / outputs;
  }
  double Source(int64_t output) const {
    return align_corners ? Step() * output : Step() * (output + 0.5) - 0.5;
  }
  int64_t Within(double position) const {
    return std::clamp<int64_t>(static_cast<int64_t>(position), 0, inputs - 1);
  }
};

using Row = std::vector<Tap>;
using Method = Row (*)(const Axis& axis, int64_t output);

// Computes the position in float32, as PyTorch does, so that both pick the same neighbour.
Row Nearest(const Axis& axis, int64_t output) {
  if (axis.is_small_image && (axis.outputs == axis.inputs || axis.outputs == 2 * axis.inputs)) {
    return {{output * axis.inputs / axis.outputs, 1}};
  }
  return {{axis.Within(static_cast<float>(output) * static_cast<float>(axis.Step())), 1}};
}

Row NearestExact(const Axis& axis, int64_t output) {
  return {{axis.Within(static_cast<float>((output + 0.5) * static_cast<float>(axis.Step()))), 1}};
}

Row Linear(const Axis& axis, int64_t output) {
  if (axis.outputs == axis.inputs) return {{output, 1}};
  double source = std::max(axis.Source(output), 0.0);
  int64_t left = axis.Within(source);
  double share = std::min(source - left, 1.0);
  return {{left, 1 - share}, {axis.Within(source + 1), share}};
}

// Keys's cubic convolution kernel. `slope` is its derivative at a distance of 1, usually called a.
double CubicWeight(double distance, double slope) {
  if (distance < 1) return ((slope + 2) * distance - (slope + 3)) * distance * distance + 1;
  return distance < 2 ? slope * (distance - 1) * (distance - 2) * (distance - 2) : 0;
}

Row Cubic(const Axis& axis, int64_t output) {
  double source = axis.Source(output);
  Row row;
  for (int offset = -1; offset <= 2; ++offset) {
    double position = std::floor(source) + offset;
    row.push_back({axis.Within(position), CubicWeight(std::abs(source - position), -0.75)});
  }
  return row;
}

// An antialiasing filter. When downsampling, it widens so that every input contributes.
Row Filtered(const Axis& axis, int64_t output, double radius, double (*filter)(double distance)) {
  double stretch = std::max(axis.Step(), 1.0);
  double center = axis.Step() * (output + 0.5);
  int64_t end = axis.Within(center + radius * stretch - 0.5) + 1;
  Row row;
  double total = 0;
  for (int64_t source = axis.Within(center - radius * stretch + 0.5); source < end; ++source) {
    row.push_back({source, filter(std::abs(source + 0.5 - center) / stretch)});
    total += row.back().weight;
  }
  for (Tap& tap : row) tap.weight /= total == 0 ? 1 : total;
  return row;
}

Row SmoothLinear(const Axis& axis, int64_t output) {
  return Filtered(axis, output, 1, [](double distance) { return std::max(1 - distance, 0.0); });
}

Row SmoothCubic(const Axis& axis, int64_t output) {
  return Filtered(axis, output, 2, [](double distance) { return CubicWeight(distance, -0.5); });
}

Row Lanczos(const Axis& axis, int64_t output) {
  return Filtered(axis, output, 3, [](double distance) {
    double angle = std::numbers::pi * distance;
    if (distance == 0) return 1.0;
    return distance < 3 ? 3 * std::sin(angle) * std::sin(angle / 3) / (angle * angle) : 0;
  });
}

TapsFor PlanOf(Method method, const Dims& sizes, bool align_corners,
               const std::vector<Scale>& scales) {
  bool is_small_image = sizes.size() == 2 && sizes[0] + sizes[1] <= 128;
  return [=](int64_t i, int64_t inputs, int64_t outputs) {
    Axis axis{inputs, outputs, align_corners, scales.at(i), is_small_image};
    return Tabulate(outputs, [&](int64_t output) { return method(axis, output); });
  };
}

// The ops take one scale per dimension, and the two nearest methods take no `align_corners`.
template <Method kMethod, typename... Scales>
struct Resize {
  static Value Aligned(const Value& x, const Dims& sizes, bool align_corners, Scales... scales) {
    return Resample(x, sizes, PlanOf(kMethod, sizes, align_corners, {scales...}));
  }
  static Value AlignedBackward(const Value& grad, const Dims& sizes, const Dims& input_shape,
                               bool align_corners, Scales... scales) {
    return ResampleBackward(grad, Trailing(input_shape, std::ssize(sizes)),
                            PlanOf(kMethod, sizes, align_corners, {scales...}));
  }
  static Value Plain(const Value& x, const Dims& sizes, Scales... scales) {
    return Aligned(x, sizes, false, scales...);
  }
  static Value PlainBackward(const Value& grad, const Dims& sizes, const Dims& input_shape,
                             Scales... scales) {
    return AlignedBackward(grad, sizes, input_shape, false, scales...);
  }
};
template <Method kMethod>
using Resize1D = Resize<kMethod, Scale>;
template <Method kMethod>
using Resize2D = Resize<kMethod, Scale, Scale>;
template <Method kMethod>
using Resize3D = Resize<kMethod, Scale, Scale, Scale>;

const Table kOps = {
    {"upsample_nearest1d", kReals, Resize1D<Nearest>::Plain},
    {"upsample_nearest2d", kReals, Resize2D<Nearest>::Plain},
    {"upsample_nearest3d", kReals, Resize3D<Nearest>::Plain},
    {"upsample_nearest1d_backward", kFloats, Resize1D<Nearest>::PlainBackward},
    {"upsample_nearest2d_backward", kFloats, Resize2D<Nearest>::PlainBackward},
    {"upsample_nearest3d_backward", kFloats, Resize3D<Nearest>::PlainBackward},
    {"_upsample_nearest_exact1d", kReals, Resize1D<NearestExact>::Plain},
    {"_upsample_nearest_exact2d", kReals, Resize2D<NearestExact>::Plain},
    {"_upsample_nearest_exact3d", kReals, Resize3D<NearestExact>::Plain},
    {"_upsample_nearest_exact1d_backward", kFloats, Resize1D<NearestExact>::PlainBackward},
    {"_upsample_nearest_exact2d_backward", kFloats, Resize2D<NearestExact>::PlainBackward},
    {"_upsample_nearest_exact3d_backward", kFloats, Resize3D<NearestExact>::PlainBackward},

    {"upsample_linear1d", kFloats, Resize1D<Linear>::Aligned},
    {"upsample_bilinear2d", kFloats, Resize2D<Linear>::Aligned},
    {"upsample_trilinear3d", kFloats, Resize3D<Linear>::Aligned},
    {"upsample_bicubic2d", kFloats, Resize2D<Cubic>::Aligned},
    {"upsample_linear1d_backward", kFloats, Resize1D<Linear>::AlignedBackward},
    {"upsample_bilinear2d_backward", kFloats, Resize2D<Linear>::AlignedBackward},
    {"upsample_trilinear3d_backward", kFloats, Resize3D<Linear>::AlignedBackward},
    {"upsample_bicubic2d_backward", kFloats, Resize2D<Cubic>::AlignedBackward},

    {"_upsample_bilinear2d_aa", kFloats, Resize2D<SmoothLinear>::Aligned},
    {"_upsample_bicubic2d_aa", kFloats, Resize2D<SmoothCubic>::Aligned},
    {"_upsample_lanczos2d_aa", kFloats, Resize2D<Lanczos>::Aligned},
    {"_upsample_bilinear2d_aa_backward", kFloats, Resize2D<SmoothLinear>::AlignedBackward},
    {"_upsample_bicubic2d_aa_backward", kFloats, Resize2D<SmoothCubic>::AlignedBackward},
    {"_upsample_lanczos2d_aa_backward", kFloats, Resize2D<Lanczos>::AlignedBackward},
};

}  // namespace
}  // namespace torch_tpu::lower
