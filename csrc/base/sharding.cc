#include "base/sharding.h"

#include <c10/util/StringUtil.h>

namespace torch_tpu {

Sharding Sharding::Of(const Dims& dims) {
  TORCH_CHECK_VALUE(std::ssize(dims) == mesh().sub_axis_count(),
                    "the sharding is for another mesh");
  Sharding sharding;
  for (int i = 0; int64_t dim : dims) sharding.Set(i++, dim);
  return sharding;
}

int64_t Sharding::PartsOf(int64_t dim) const {
  int64_t parts = 1;
  for (int i = 0; i < mesh().sub_axis_count(); ++i) {
    if (DimOf(i) == dim) parts *= mesh().sub_axes()[i].size;
  }
  return parts;
}

bool Sharding::CanSplit(const Dims& shape, int64_t dim, int sub_axis) const {
  if (dim < 0 || dim >= std::ssize(shape) || Product(shape) == 0) return false;
  return shape[dim] % (PartsOf(dim) * mesh().sub_axes()[sub_axis].size) == 0;
}

Sharding Sharding::FittedTo(const Dims& shape) const {
  Sharding fitted;
  for (int i = 0; i < mesh().sub_axis_count(); ++i) {
    if (fitted.CanSplit(shape, DimOf(i), i)) fitted.Set(i, DimOf(i));
  }
  return fitted;
}

Type Sharding::ShardType(Type whole) const {
  for (int64_t dim = 0; int64_t& size : whole.shape) size /= PartsOf(dim++);
  return whole;
}

Dims Sharding::ShardStart(const Dims& shape, int64_t chip) const {
  Dims start(shape.size(), 0);
  Dims part = shape;
  int64_t chips_per_step = mesh().size();
  for (int i = 0; i < mesh().sub_axis_count(); ++i) {
    int64_t size = mesh().sub_axes()[i].size;
    chips_per_step /= size;
    if (!Uses(i)) continue;
    part[DimOf(i)] /= size;
    start[DimOf(i)] += chip / chips_per_step % size * part[DimOf(i)];
  }
  return start;
}

std::vector<std::string> Sharding::AxesOf(int64_t dim) const {
  std::vector<std::string> names;
  for (int i = 0; i < mesh().sub_axis_count(); ++i) {
    const std::string& name = mesh().axes()[mesh().sub_axes()[i].axis].name;
    if (DimOf(i) == dim && (names.empty() || names.back() != name)) names.push_back(name);
  }
  return names;
}

std::string Sharding::Spelling(int64_t rank) const {
  std::vector<std::string> dims;
  for (int64_t dim = 0; dim < rank; ++dim) {
    std::vector<std::string> names = AxesOf(dim);
    int64_t chips = 1;
    for (const auto& [name, size] : mesh().axes())
      chips *= std::ranges::count(names, name) > 0 ? size : 1;
    dims.push_back(names.empty() ? "None" : c10::Join("+", names));
    if (PartsOf(dim) < chips) dims.back() += c10::str(":", PartsOf(dim));
  }
  return "(" + c10::Join(", ", dims) + ")";
}

}  // namespace torch_tpu
