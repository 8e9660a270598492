#pragma once

#include <string>

#include "base/type.h"

namespace torch_tpu::distributed {

// One of the few primitives from which every call of torch.distributed is built. Each takes a real
// (not complex) vector from every rank, all of the same length and dtype, and returns a vector to
// every rank.
struct Collective {
  enum Kind : uint8_t { kAllReduce, kReduceScatter, kBroadcast, kAllGather, kAllToAll, kSend };
  enum Reduction : uint8_t { kSum, kProduct, kMin, kMax };

  // The name of the function that the user called, for error messages.
  std::string name;
  Kind kind;
  Reduction reduction = kSum;
  int root = 0;

  // Describes everything that the ranks must agree on, such as "all_reduce on 8 elements of Float
  // by sum".
  std::string Describe(const Type& input) const;
  Type ResultType(const Type& input, int64_t ranks) const;
  // Returns a program with one replica per rank, whose text is the same on every rank. A send has
  // two replicas, of which replica 0 is the sender.
  std::string Stablehlo(const Type& input, int64_t ranks) const;
};

}  // namespace torch_tpu::distributed
