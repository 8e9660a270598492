#pragma once

#include "hlo/shape.h"

namespace torch_tpu::hlo {

// Groups of equal size, which together hold every replica of a program once.
using ReplicaGroups = std::vector<Dims>;

// One of the few primitives from which every call of torch.distributed is built. Each takes a real
// (not complex) vector from every rank, all of the same length and dtype, and returns a vector to
// every rank. A send is a broadcast within a group of two, because a collective permute would need
// every replica of its program.
struct Collective {
  enum Kind : uint8_t { kAllReduce, kReduceScatter, kBroadcast, kAllGather, kAllToAll };
  enum Reduction : uint8_t { kSum, kProduct, kMin, kMax };

  Kind kind;
  Reduction reduction = kSum;
  // A position within each group.
  int64_t root = 0;

  // Such a collective takes an array of any shape.
  bool is_elementwise() const { return kind == kAllReduce || kind == kBroadcast; }
  Type ResultType(const Type& input, int64_t ranks) const;
  Value Emit(const Value& x, const ReplicaGroups& groups) const;
};

}  // namespace torch_tpu::hlo
