#include "hlo/linear.h"

#include <c10/util/StringUtil.h>

#include "hlo/syntax.h"

namespace torch_tpu::hlo {
namespace {

using syntax::Array;
using syntax::Fields;
using syntax::List;

std::string PrecisionConfig(Precision precision) {
  constexpr std::array kNames = {"DEFAULT", "HIGH", "HIGHEST"};
  std::string one = syntax::Enum("precision", kNames.at(static_cast<size_t>(precision)));
  return "[" + one + ", " + one + "]";
}

Dims FreeShape(const Value& x, const DotDims& dims) {
  return Pick(x.shape(), OtherDims(Join(dims.batch, dims.contracting), x.rank()));
}

std::string Labels(const ConvDims& dims, int64_t rank, const char* batch, const char* feature) {
  std::vector<std::string> labels(rank);
  labels.at(dims.batch) = batch;
  labels.at(dims.feature) = feature;
  int spatial = 0;
  for (int64_t dim : dims.Spatial(rank)) labels[dim] = std::to_string(spatial++);
  return "[" + c10::Join(", ", labels) + "]";
}

}  // namespace

Value Dot(const Value& a, const DotDims& a_dims, const Value& b, const DotDims& b_dims,
          DType result, Precision precision) {
  Dims batch = Pick(a.shape(), a_dims.batch);
  TORCH_CHECK(a.dtype() == b.dtype() && batch == Pick(b.shape(), b_dims.batch) &&
                  Pick(a.shape(), a_dims.contracting) == Pick(b.shape(), b_dims.contracting),
              "cannot multiply ", syntax::TypeName(a.type), " and ", syntax::TypeName(b.type));
  std::string numbers = Fields({{"lhs_batching_dimensions", List(a_dims.batch)},
                                {"rhs_batching_dimensions", List(b_dims.batch)},
                                {"lhs_contracting_dimensions", List(a_dims.contracting)},
                                {"rhs_contracting_dimensions", List(b_dims.contracting)}});
  return Emit("stablehlo.dot_general", {a, b},
              {Join(Join(batch, FreeShape(a, a_dims)), FreeShape(b, b_dims)), result},
              {Fields({{"dot_dimension_numbers", "#stablehlo.dot<" + numbers + ">"},
                       {"precision_config", PrecisionConfig(precision)}}),
               std::pair(a_dims, b_dims)});
}

Value Convolve(const Value& x, const Value& kernel, const Convolution& convolution, DType result,
               Precision precision) {
  const auto& [input, weights, output, window, input_dilations, feature_groups, batch_groups] =
      convolution;
  int64_t rank = x.rank();
  TORCH_CHECK(x.dtype() == kernel.dtype() && kernel.rank() == rank &&
                  x.size(input.feature) == kernel.size(weights.feature) * feature_groups &&
                  kernel.size(weights.batch) % (feature_groups * batch_groups) == 0,
              "cannot convolve ", syntax::TypeName(x.type), " and ", syntax::TypeName(kernel.type));

  Dims shape(rank);
  shape.at(output.batch) = x.size(input.batch) / batch_groups;
  shape.at(output.feature) = kernel.size(weights.batch);
  Dims extents = Pick(x.shape(), input.Spatial(rank));
  for (size_t i = 0; i < extents.size(); ++i) {
    int64_t dilated = (extents[i] - 1) * input_dilations.at(i) + 1;
    shape[output.Spatial(rank)[i]] = window.Positions(i, dilated);
  }
  std::string numbers = Labels(input, rank, "b", "f") + "x" + Labels(weights, rank, "o", "i") +
                        "->" + Labels(output, rank, "b", "f");
  return Emit("stablehlo.convolution", {x, kernel}, {shape, result},
              {Fields({{"dimension_numbers", "#stablehlo.conv<" + numbers + ">"},
                       {"window_strides", Array(window.strides)},
                       {"padding", syntax::Padding(window.low, window.high)},
                       {"lhs_dilation", Array(input_dilations)},
                       {"rhs_dilation", Array(window.dilations)},
                       {"feature_group_count", syntax::Integer(feature_groups)},
                       {"batch_group_count", syntax::Integer(batch_groups)},
                       {"precision_config", PrecisionConfig(precision)}}),
               std::pair(convolution, precision)});
}

Value OptimizationBarrier(const Value& x) {
  return Emit("stablehlo.optimization_barrier", {x}, x.type, {.details = Elementwise{}});
}

}  // namespace torch_tpu::hlo
