#pragma once

#include "base/sharding.h"
#include "hlo/function.h"

// The annotations of Shardy, which XLA's partitioner follows. They never change a value.
namespace torch_tpu::hlo {

// The attribute of an argument or a result of `main`.
std::string ShardingAttribute(const Sharding& sharding, int64_t rank);
// Wraps the functions in a module that declares the mesh. The first function stays on the first
// line.
std::string PartitionedModule(const std::string& functions);

// Returns `x`, which has this sharding from here on.
Value Constrain(const Value& x, const Sharding& sharding);

}  // namespace torch_tpu::hlo
