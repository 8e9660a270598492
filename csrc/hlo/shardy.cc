#include "hlo/shardy.h"

#include <c10/util/StringUtil.h>

namespace torch_tpu::hlo {
namespace {

// Each sub-axis is an axis to Shardy. The user's names stay out, so that they cannot clash with its
// syntax.
std::string SubAxisName(int sub_axis) { return c10::str("\"a", sub_axis, "\""); }

std::string ShardyText(const Sharding& sharding, int64_t rank) {
  std::vector<std::string> dims;
  for (int64_t dim = 0; dim < rank; ++dim) {
    std::vector<std::string> names;
    for (int i = 0; i < mesh().sub_axis_count(); ++i) {
      if (sharding.DimOf(i) == dim) names.push_back(SubAxisName(i));
    }
    dims.push_back("{" + c10::Join(", ", names) + "}");
  }
  return "#sdy.sharding<@mesh, [" + c10::Join(", ", dims) + "]>";
}

}  // namespace

std::string ShardingAttribute(const Sharding& sharding, int64_t rank) {
  return "sdy.sharding = " + ShardyText(sharding, rank);
}

std::string PartitionedModule(const std::string& functions) {
  std::vector<std::string> axes;
  for (int i = 0; const Mesh::SubAxis& sub_axis : mesh().sub_axes()) {
    axes.push_back(c10::str(SubAxisName(i++), "=", sub_axis.size));
  }
  return c10::str("module attributes {mhlo.num_partitions = ", mesh().size(),
                  " : i32} { sdy.mesh @mesh = <[", c10::Join(", ", axes), "]> ", functions, "}\n");
}

Value Constrain(const Value& x, const Sharding& sharding) {
  return Emit("sdy.sharding_constraint", {x}, x.type,
              {"sharding = " + ShardyText(sharding, x.rank()), sharding});
}

}  // namespace torch_tpu::hlo
