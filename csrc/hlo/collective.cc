#include "hlo/collective.h"

#include "hlo/syntax.h"

namespace torch_tpu::hlo {
namespace {

using syntax::Fields;
using syntax::Integer;

int64_t SizeOf(const ReplicaGroups& groups) { return std::ssize(groups.at(0)); }

// Returns a matrix with a row for each group, as an attribute.
std::string Replicas(const ReplicaGroups& groups) {
  std::vector<std::string> rows;
  std::ranges::transform(groups, std::back_inserter(rows),
                         [](const Dims& group) { return syntax::List(group); });
  return c10::str("dense<[", c10::Join(", ", rows), "]> : tensor<", groups.size(), "x",
                  SizeOf(groups), "xi64>");
}

Type WithRows(const Value& x, int64_t rows) { return {WithSize(x.shape(), 0, rows), x.dtype()}; }

}  // namespace

Value ReplicaId() { return Emit("stablehlo.replica_id", {}, {{}, DType::UInt32}); }

Value AllReduce(const Value& x, const ReplicaGroups& groups, const Combine& combine) {
  return Emit("stablehlo.all_reduce", {x}, x.type, {Fields({{"replica_groups", Replicas(groups)}})},
              {CombineRegion(x.dtype(), combine)});
}

Value AllGather(const Value& x, const ReplicaGroups& groups) {
  return Emit("stablehlo.all_gather", {x}, WithRows(x, x.size(0) * SizeOf(groups)),
              {Fields({{"all_gather_dim", Integer(0)}, {"replica_groups", Replicas(groups)}})});
}

Value ReduceScatter(const Value& x, const ReplicaGroups& groups, const Combine& combine) {
  return Emit("stablehlo.reduce_scatter", {x}, WithRows(x, x.size(0) / SizeOf(groups)),
              {Fields({{"scatter_dimension", Integer(0)}, {"replica_groups", Replicas(groups)}})},
              {CombineRegion(x.dtype(), combine)});
}

Value AllToAll(const Value& x, const ReplicaGroups& groups) {
  return Emit("stablehlo.all_to_all", {x}, x.type,
              {Fields({{"split_dimension", Integer(0)},
                       {"concat_dimension", Integer(0)},
                       {"split_count", Integer(SizeOf(groups))},
                       {"replica_groups", Replicas(groups)}})});
}

}  // namespace torch_tpu::hlo
