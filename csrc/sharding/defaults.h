// The shardings of arrays that nothing else decides.
#pragma once

#include "base/sharding.h"

namespace torch_tpu::sharding {

// The fewest elements that are worth splitting. It counts elements and not bytes, so that a 16-bit
// weight and its float32 state are split alike. Tests lower it, to split nearly everything.
int64_t& LeastLargeElements();
inline bool IsLarge(const Dims& shape) { return Product(shape) >= LeastLargeElements(); }

// Adds the sub-axes that `sharding` leaves unused. Each axis takes the first dimension that it
// divides, and if possible one that no other axis splits.
Sharding Spread(Sharding sharding, const Dims& shape);

// A large array is split over all chips, as FSDP splits a weight. A small one is replicated.
Sharding DefaultFor(const Dims& shape);

// Splits the first dimensions of a batch as far as they divide, so that the split survives when a
// linear layer flattens them. The last dimension holds features, and stays whole.
Sharding ByRows(const Dims& shape);

// Returns the sharding that leaves every element on its chip when an array is reshaped. It lacks
// the splits that do not line up with the new shape.
Sharding Reshaped(const Sharding& sharding, const Dims& from, const Dims& to);

}  // namespace torch_tpu::sharding
