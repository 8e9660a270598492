#pragma once

#include "hlo/shape.h"

// Collective ops within groups of a program's replicas. Ops that split or concatenate do so along
// dimension 0.
namespace torch_tpu::hlo {

// Groups of equal size, which together hold every replica once.
using ReplicaGroups = std::vector<Dims>;

Value ReplicaId();
Value AllReduce(const Value& x, const ReplicaGroups& groups, const Combine& combine);
Value AllGather(const Value& x, const ReplicaGroups& groups);
Value ReduceScatter(const Value& x, const ReplicaGroups& groups, const Combine& combine);
Value AllToAll(const Value& x, const ReplicaGroups& groups);

}  // namespace torch_tpu::hlo
