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
Value Broadcast(const Value& x, int root, int64_t ranks) {
  Value bits =
      hlo::Select(hlo::Equal(hlo::ReplicaId(), root), hlo::Bitcast(x, BitsOf(x.dtype())), 0);
  return hlo::Bitcast(hlo::AllReduce(bits, ranks, std::plus<>()), x.dtype());
}

Value Lower(const Collective& collective, const Value& x, int64_t ranks) {
  switch (collective.kind) {
    case Collective::kAllReduce:
      return hlo::AllReduce(x, ranks, CombineOf(collective.reduction));
    case Collective::kReduceScatter:
      return hlo::ReduceScatter(x, ranks, CombineOf(collective.reduction));
    case Collective::kBroadcast:
      return Broadcast(x, collective.root, ranks);
    case Collective::kAllGather:
      return hlo::AllGather(x, ranks);
    case Collective::kAllToAll:
      return hlo::AllToAll(x, ranks);
    default:
      return hlo::CollectivePermute(x);
  }
}

}  // namespace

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

std::string Collective::Stablehlo(const Type& input, int64_t ranks) const {
  hlo::Function function;
  Value result = Lower(*this, function.AddParameter({input}), ranks);
  return "func.func @main" + function.Finish({result}).text;
}

}  // namespace torch_tpu::distributed
