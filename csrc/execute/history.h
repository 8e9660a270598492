#pragma once

#include "base/activity.h"
#include "execute/program.h"

namespace torch_tpu::graph {

// Remembers the pieces that needed new programs, to tell why the next one does.
class History {
 public:
  // Returns how the piece differs from the last one like it. Warns if there are ever more of those.
  Note Add(const Piece& piece, const Demand& demand);

 private:
  struct Entry {
    std::vector<KernelRef> kernels;
    Hash key;
    std::vector<bool> results;
  };
  // Pieces that start with the same few ops.
  struct Family {
    std::shared_ptr<const Entry> latest;
    int size = 0;
  };

  static Note Compare(const Entry& earlier, const Piece& piece, const Demand& demand);

  // By the names of all their ops.
  Lru<std::shared_ptr<const Entry>> entries_{128};
  Lru<Family> families_{128};
};

}  // namespace torch_tpu::graph
