#pragma once

#include <algorithm>
#include <memory>
#include <string>
#include <vector>

#include "sharding/propagate.h"
#include "tape/liveness.h"
#include "tape/piece.h"

namespace torch_tpu::execute {

using namespace tape;  // NOLINT(google-build-using-namespace)

// A kernel for operands with certain shardings.
struct ShardedKernel {
  KernelRef kernel;
  std::vector<Sharding> results;
  std::vector<sharding::Resharding> reshardings;
};

// How a piece is divided among the chips of a mesh, given the shardings of its inputs.
struct Partition {
  Hash key;
  // By input, by node and by result of the piece.
  std::vector<Sharding> inputs;
  std::vector<std::shared_ptr<const ShardedKernel>> kernels;
  std::vector<Sharding> results;
  // What each chip gathers from the others, and for how many of the ops.
  int64_t gathered_bytes = 0;
  int gathering_nodes = 0;
};
using PartitionRef = std::shared_ptr<const Partition>;

// What is asked of a piece: a flag per result, and a flag per node for its checks.
struct Demand {
  // The demand if nothing fails.
  static Demand Of(const Piece& piece, const Liveness& liveness);

  std::vector<bool> results;
  std::vector<bool> checks;
  // Only a mesh has these two. The demanded results have to end up with these shardings.
  PartitionRef partition;
  std::vector<Sharding> shardings;

  Hash partition_key() const { return partition ? partition->key : Hash(); }
  bool IsEmpty() const {
    return std::ranges::none_of(results, std::identity()) &&
           std::ranges::none_of(checks, std::identity());
  }
};

// Says how to call the executable of a piece, which has only the ops that one demand needs. If any
// checks are demanded, a last output holds the verdict of each.
struct Program {
  Demand provides;
  std::vector<int> arguments;  // Indices into the piece's inputs.
  std::vector<int> outputs;    // Indices into the piece's results.
  std::vector<int> aliased;    // Indices into `arguments`, of those that can be donated.

  int verdicts = 0;

  Hash text_hash;
  // Whether an execution of the program has been seen to succeed.
  mutable bool has_run = false;
};
using ProgramRef = std::shared_ptr<const Program>;

struct Assembly {
  Program program;
  std::string stablehlo;
};
Assembly Assemble(const Recording& recording, const Piece& piece, const Demand& demand);

}  // namespace torch_tpu::execute
