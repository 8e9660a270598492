#include "hlo/collective.h"

#include "hlo/syntax.h"

namespace torch_tpu::hlo {
namespace {

using syntax::Fields;
using syntax::Integer;

// Returns the matrix [[0, 1, ..., count - 1]] as an attribute: one group that holds every replica.
std::string Replicas(int64_t count) {
  return c10::str("dense<[", syntax::List(Range(0, count)), "]> : tensor<1x", count, "xi64>");
}

Type WithRows(const Value& x, int64_t rows) { return {WithSize(x.shape(), 0, rows), x.dtype()}; }

}  // namespace

Value ReplicaId() { return Emit("stablehlo.replica_id", {}, {{}, DType::UInt32}); }

Value AllReduce(const Value& x, int64_t count, const Combine& combine) {
  return Emit("stablehlo.all_reduce", {x}, x.type, {Fields({{"replica_groups", Replicas(count)}})},
              {CombineRegion(x.dtype(), combine)});
}

Value AllGather(const Value& x, int64_t count) {
  return Emit("stablehlo.all_gather", {x}, WithRows(x, x.size(0) * count),
              {Fields({{"all_gather_dim", Integer(0)}, {"replica_groups", Replicas(count)}})});
}

Value ReduceScatter(const Value& x, int64_t count, const Combine& combine) {
  return Emit("stablehlo.reduce_scatter", {x}, WithRows(x, x.size(0) / count),
              {Fields({{"scatter_dimension", Integer(0)}, {"replica_groups", Replicas(count)}})},
              {CombineRegion(x.dtype(), combine)});
}

Value AllToAll(const Value& x, int64_t count) {
  return Emit("stablehlo.all_to_all", {x}, x.type,
              {Fields({{"split_dimension", Integer(0)},
                       {"concat_dimension", Integer(0)},
                       {"split_count", Integer(count)},
                       {"replica_groups", Replicas(count)}})});
}

Value CollectivePermute(const Value& x) {
  return Emit("stablehlo.collective_permute", {x}, x.type,
              {Fields({{"source_target_pairs", Replicas(2)}})});
}

}  // namespace torch_tpu::hlo
