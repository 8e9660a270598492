// The op behind the calls of torch.distributed.

#include "hlo/collective.h"

#include "lower/common.h"

namespace torch_tpu::lower {
namespace {

// `replicas` holds all replica groups, one after another.
Value Exchange(const Value& vector, int64_t kind, int64_t reduction, int64_t root,
               const Dims& replicas, int64_t group_size) {
  ReplicaGroups groups;
  for (auto first = replicas.begin(); first != replicas.end(); first += group_size) {
    groups.emplace_back(first, first + group_size);
  }
  Collective collective{static_cast<Collective::Kind>(kind),
                        static_cast<Collective::Reduction>(reduction), root};
  // A TPU would have to copy a matrix to flatten it.
  const Instruction* producer = Function::Current().FindInstruction(vector);
  bool keeps_shape = collective.is_elementwise() && producer && producer->op == "stablehlo.reshape";
  return Flatten(collective.Emit(keeps_shape ? Value(producer->operands[0]) : vector, groups));
}

const Table kOps = {
    {"collective(Tensor self, int kind, int reduction, int root, int[] replicas, int group_size) "
     "-> Tensor",
     kStorable, Exchange},
};

}  // namespace
}  // namespace torch_tpu::lower
