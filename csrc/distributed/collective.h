#pragma once

#include <string>

#include "hlo/collective.h"

namespace torch_tpu::distributed {

// The replicas of a collective's program. As in Google's own backends, the program may have a
// replica on every device of the slice, even though only the members of a subgroup launch it.
struct Replicas {
  // If the slice does not divide into groups of the members' size, the program is for them alone.
  static Replicas Of(const Dims& member_ids, Dims all_ids);

  // By replica: the id of its device.
  Dims device_ids;
  // By rank within the group: its replica.
  Dims members;
  hlo::ReplicaGroups groups;
};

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
  // Returns a program whose text is the same on every member. Of a send's two members, the first is
  // the sender.
  std::string Stablehlo(const Type& input, const Replicas& replicas) const;
};

}  // namespace torch_tpu::distributed
