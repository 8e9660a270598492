#pragma once

#include "hlo/shape.h"

// Collective ops among all `count` replicas of a program. Ops that split or concatenate do so along
// dimension 0.
namespace torch_tpu::hlo {

Value ReplicaId();
Value AllReduce(const Value& x, int64_t count, const Combine& combine);
Value AllGather(const Value& x, int64_t count);
Value ReduceScatter(const Value& x, int64_t count, const Combine& combine);
Value AllToAll(const Value& x, int64_t count);
// Sends `x` from replica 0 to replica 1.
Value CollectivePermute(const Value& x);

}  // namespace torch_tpu::hlo
