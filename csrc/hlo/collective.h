#pragma once

#include "hlo/shape.h"

// Ops among all `count` replicas of a program. Those that divide or join do so along dimension 0.
namespace torch_tpu::hlo {

Value ReplicaId();
Value AllReduce(const Value& x, int64_t count, const Combine& combine);
Value AllGather(const Value& x, int64_t count);
Value ReduceScatter(const Value& x, int64_t count, const Combine& combine);
Value AllToAll(const Value& x, int64_t count);
// Replica 1 gets the value of replica 0.
Value PassOn(const Value& x);

}  // namespace torch_tpu::hlo
