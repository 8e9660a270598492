#include "python/flex.h"

#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/pybind.h>

#include "python/callback.h"
#include "trace/flex.h"
#include "trace/region.h"

namespace torch_tpu::python {
namespace {

using trace::FlexCall;
using trace::TensorList;

FlexCall NewFlexCall(TensorList operands, double scale, TensorList blocks, int64_t block_height,
                     int64_t block_width, py::function modify) {
  return {std::move(operands), scale,       std::move(blocks),
          block_height,        block_width, AsTensorFunction(modify)};
}

TensorList FlexBackward(const FlexCall& call, const TensorList& results, const TensorList& grads,
                        const TensorList& captured, py::function differentiate) {
  return trace::FlexBackward(call, results, grads, captured, AsTensorFunction(differentiate));
}

py::object WithoutChecks(py::function function) {
  py::object result;
  trace::WithoutChecks([&] { result = function(); });
  return result;
}

}  // namespace

void DefineFlex(py::module_& module) {
  py::class_<FlexCall>(module, "FlexCall")
      .def(py::init(&NewFlexCall))
      .def("forward", torch::wrap_pybind_function(trace::Flex))
      .def("backward", torch::wrap_pybind_function(FlexBackward));
  module.def("without_checks", torch::wrap_pybind_function(WithoutChecks));
}

}  // namespace torch_tpu::python
