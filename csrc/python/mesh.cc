#include "python/mesh.h"

#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/pybind.h>

#include "dispatch/sharding.h"
#include "pjrt/client.h"
#include "sharding/defaults.h"

namespace torch_tpu::python {
namespace {

using Sizes = std::vector<std::pair<std::string, int64_t>>;

// A notebook may run the same cell again.
void SetMesh(const std::string& text) {
  Mesh::Axes request = ParseMesh(text);
  if (pjrt::HasClient()) {
    Mesh wanted = request.empty() ? Mesh() : Mesh(request, std::ssize(pjrt::client().devices()));
    TORCH_CHECK(wanted.axes() == mesh().axes(),
                "the mesh cannot change once the tpu device has been used. Call "
                "torch.tpu.set_mesh before that, which in a notebook takes a restart");
  }
  ChosenMesh() = std::move(request);
}

Sizes MeshAxes() {
  pjrt::client();
  Sizes sizes;
  for (const auto& [name, size] : mesh().axes()) sizes.emplace_back(name, size);
  return sizes;
}

Sizes MeshSubAxes() {
  pjrt::client();
  Sizes sizes;
  for (const Mesh::SubAxis& one : mesh().sub_axes()) {
    sizes.emplace_back(mesh().axes()[one.axis].name, one.size);
  }
  return sizes;
}

std::vector<std::vector<std::string>> AxesByDim(const at::Tensor& tensor) {
  Sharding sharding = dispatch::ShardingOf(tensor);
  std::vector<std::vector<std::string>> axes;
  axes.reserve(tensor.dim());
  for (int64_t dim = 0; dim < tensor.dim(); ++dim) axes.push_back(sharding.AxesOf(dim));
  return axes;
}

int64_t SetLeastLargeElements(int64_t elements) {
  return std::exchange(sharding::LeastLargeElements(), elements);
}

}  // namespace

void DefineMesh(pybind11::module_& module) {
  auto waiting = [](auto* function) { return torch::wrap_pybind_function_no_gil(*function); };
  module.def("set_mesh", waiting(SetMesh));
  module.def("mesh_axes", waiting(MeshAxes));
  module.def("mesh_sub_axes", waiting(MeshSubAxes));
  module.def("sharding", waiting(AxesByDim));
  module.def("shard", waiting(dispatch::Shard));
  module.def("set_least_large_elements", SetLeastLargeElements);
}

}  // namespace torch_tpu::python
