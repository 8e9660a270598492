#include "distributed/collective.h"

#include "hlo/collective.h"
#include "hlo/elementwise.h"

namespace torch_tpu::distributed {
namespace {

using hlo::Value;

hlo::Combine CombineOf(Collective::Reduction reduction) {
  if (reduction == Collective::kSum) return std::plus<>();
  if (reduction == Collective::kProduct) return std::multiplies<>();
  return reduction == Collective::kMin ? hlo::Minimum : hlo::Maximum;
}

// No plugin implements XLA's collective broadcast, so this is an all-reduce to which the other
// ranks contribute zeros. Summing the bits as integers keeps every float exact, even -0 and NaN.
Value Broadcast(const Value& x, int64_t root, const hlo::ReplicaGroups& groups) {
  Value bits =
      hlo::Select(hlo::Equal(hlo::ReplicaId(), root), hlo::Bitcast(x, BitsOf(x.dtype())), 0);
  return hlo::Bitcast(hlo::AllReduce(bits, groups, std::plus<>()), x.dtype());
}

Value Lower(const Collective& collective, const Value& x, const Replicas& replicas) {
  const hlo::ReplicaGroups& groups = replicas.groups;
  switch (collective.kind) {
    case Collective::kAllReduce:
      return hlo::AllReduce(x, groups, CombineOf(collective.reduction));
    case Collective::kReduceScatter:
      return hlo::ReduceScatter(x, groups, CombineOf(collective.reduction));
    case Collective::kBroadcast:
      return Broadcast(x, replicas.members.at(collective.root), groups);
    case Collective::kAllGather:
      return hlo::AllGather(x, groups);
    case Collective::kAllToAll:
      return hlo::AllToAll(x, groups);
    default:
      // A collective permute would need every replica of the program, and only two launch a send.
      return Broadcast(x, replicas.members[0], groups);
  }
}

}  // namespace

Replicas Replicas::Of(const Dims& member_ids, Dims all_ids) {
  if (all_ids.size() % member_ids.size() != 0) all_ids = member_ids;
  std::ranges::sort(all_ids);
  Replicas replicas{.device_ids = all_ids};
  for (int64_t id : member_ids) {
    replicas.members.push_back(std::ranges::find(all_ids, id) - all_ids.begin());
  }
  replicas.groups = {replicas.members};
  for (int64_t replica = 0; replica < std::ssize(all_ids); ++replica) {
    if (std::ranges::count(replicas.members, replica) > 0) continue;
    if (replicas.groups.back().size() == member_ids.size()) replicas.groups.emplace_back();
    replicas.groups.back().push_back(replica);
  }
  // Groups that divide the slice in the same way then share one program.
  std::ranges::sort(replicas.groups);
  return replicas;
}

std::string Collective::Describe(const Type& input) const {
  constexpr std::array kReductions = {"sum", "product", "min", "max"};
  std::string text = c10::str(name, " on ", Product(input.shape), " elements of ", input.dtype);
  if (kind == kAllReduce || kind == kReduceScatter)
    text += c10::str(" by ", kReductions.at(reduction));
  if (kind == kBroadcast || kind == kSend) text += c10::str(" from rank ", root);
  return text;
}

Type Collective::ResultType(const Type& input, int64_t ranks) const {
  int64_t length = Product(input.shape);
  if (kind == kAllGather) length *= ranks;
  if (kind == kReduceScatter) length /= ranks;
  return {{length}, input.dtype};
}

std::string Collective::Stablehlo(const Type& input, const Replicas& replicas) const {
  hlo::Function function;
  Value result = Lower(*this, function.AddParameter({input}), replicas);
  return "func.func @main" + function.Finish({result}).text;
}

}  // namespace torch_tpu::distributed
