#pragma once

#include "base/lru.h"
#include "execute/program.h"

namespace torch_tpu::execute {

// Decides where the arrays of a mesh lie. A sharding is only a request to XLA, which inserts the
// collectives that it takes, so a poor choice costs only time and memory.
class Partitioner {
 public:
  // Gives the demanded results their shardings, and completes the demand. Without a mesh, it does
  // nothing.
  void Place(const Recording& recording, const Piece& piece, Demand& demand);
  // Makes the results' storages keep those shardings. Call it once the piece is sure to run as it
  // is, and not with padding.
  static void Settle(const Recording& recording, const Piece& piece, const Demand& demand);
  // Halves the pieces that would gather too much. XLA may gather all of a program's weights before
  // it uses the first, so a model of few ops would otherwise be whole on each chip.
  std::vector<Piece> FitToChips(const Recording& recording, const Liveness& liveness,
                                std::vector<Piece> pieces, int64_t chip_bytes);
  // Whether all inputs have their shardings. The results of a waiting flush may not.
  static bool CanPlace(const Recording& recording, const Piece& piece);

 private:
  PartitionRef PartitionOf(const Recording& recording, const Piece& piece);
  std::shared_ptr<const ShardedKernel> Sharded(const KernelRef& kernel,
                                               const std::vector<Sharding>& operands, bool trains);

  Lru<PartitionRef> partitions_{2048};
  FunctionLru<std::shared_ptr<const ShardedKernel>> kernels_;
};

// Tells `torch.tpu.explain` of a launch's large arrays, and of those that move between chips.
void ReportShardings(const Recording& recording, const Piece& piece, const Program& program);

}  // namespace torch_tpu::execute
