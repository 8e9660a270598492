#pragma once

#include <string>

#include "base/type.h"

namespace torch_tpu::distributed {

// One of the few exchanges that all of torch.distributed is made from. Each takes a vector of real
// numbers from every rank, of one length and dtype, and gives each a vector.
struct Collective {
  enum Kind : uint8_t { kAllReduce, kReduceScatter, kBroadcast, kAllGather, kAllToAll, kSend };
  enum Reduction : uint8_t { kSum, kProduct, kMin, kMax };

  // What the user called, for messages.
  std::string name;
  Kind kind;
  Reduction reduction = kSum;
  int root = 0;

  // All that the ranks have to agree on, in words.
  std::string Describe(const Type& input) const;
  Type ResultType(const Type& input, int64_t ranks) const;
  // A program with a replica for each rank, so its text is the same on all. Of the two in a send,
  // the first is the sender.
  std::string Stablehlo(const Type& input, int64_t ranks) const;
};

}  // namespace torch_tpu::distributed
