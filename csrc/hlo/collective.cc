#include "hlo/collective.h"

#include "hlo/elementwise.h"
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

Combine CombineOf(Collective::Reduction reduction) {
  if (reduction == Collective::kSum) return std::plus<>();
  if (reduction == Collective::kProduct) return std::multiplies<>();
  return reduction == Collective::kMin ? Minimum : Maximum;
}

Value AllReduce(const Value& x, const ReplicaGroups& groups, const Combine& combine) {
  return Emit("stablehlo.all_reduce", {x}, x.type,
              {Fields({{"replica_groups", Replicas(groups)}}), Elementwise{}},
              {CombineRegion(x.dtype(), combine)});
}

// No plugin implements XLA's collective broadcast, so this is an all-reduce to which the other
// ranks contribute zeros. Summing the bits as integers keeps every float exact, even -0 and NaN.
Value BroadcastFrom(const Value& x, int64_t root, const ReplicaGroups& groups) {
  Value replica = Emit("stablehlo.replica_id", {}, {{}, DType::UInt32});
  Value is_root = Constant(false, DType::Bool);
  for (const Dims& group : groups) is_root = is_root | Equal(replica, group.at(root));
  Value bits = Select(is_root, Bitcast(x, BitsOf(x.dtype())), 0);
  return Bitcast(AllReduce(bits, groups, std::plus<>()), x.dtype());
}

}  // namespace

Type Collective::ResultType(const Type& input, int64_t ranks) const {
  int64_t length = Product(input.shape);
  if (kind == kAllGather) length *= ranks;
  if (kind == kReduceScatter) length /= ranks;
  return {{length}, input.dtype};
}

// The details of the ops that split or concatenate are the size of a group.
Value Collective::Emit(const Value& x, const ReplicaGroups& groups) const {
  int64_t ranks = SizeOf(groups);
  Type result = ResultType(x.type, ranks);
  std::string replicas = Replicas(groups);
  switch (kind) {
    case kAllReduce:
      return AllReduce(x, groups, CombineOf(reduction));
    case kBroadcast:
      return BroadcastFrom(x, root, groups);
    case kAllGather:
      return hlo::Emit(
          "stablehlo.all_gather", {x}, result,
          {Fields({{"all_gather_dim", Integer(0)}, {"replica_groups", replicas}}), ranks});
    case kReduceScatter:
      return hlo::Emit(
          "stablehlo.reduce_scatter", {x}, result,
          {Fields({{"scatter_dimension", Integer(0)}, {"replica_groups", replicas}}), ranks},
          {CombineRegion(x.dtype(), CombineOf(reduction))});
    default:
      return hlo::Emit("stablehlo.all_to_all", {x}, result,
                       {Fields({{"split_dimension", Integer(0)},
                                {"concat_dimension", Integer(0)},
                                {"split_count", Integer(ranks)},
                                {"replica_groups", replicas}}),
                        ranks});
  }
}

}  // namespace torch_tpu::hlo
