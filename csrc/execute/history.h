#pragma once

#include "base/activity.h"
#include "execute/program.h"

namespace torch_tpu::execute {

// Remembers the pieces that needed new programs, to tell why the next one does.
class History {
 public:
  // Returns how the piece differs from the last similar one. Warns if similar ones keep coming.
  Note Add(const Piece& piece, const Demand& demand, Ticket ticket);

 private:
  struct Entry {
    std::vector<KernelRef> kernels;
    Hash key;
    Hash partition;
    std::vector<bool> results;
  };
  // Pieces that start with the same few ops.
  struct Family {
    std::shared_ptr<const Entry> latest;
    Ticket latest_ticket = kNoTicket;
    int size = 0;
  };

  static Note Compare(const Entry& earlier, const Piece& piece, const Demand& demand);

  // The latest piece with each sequence of op names.
  Lru<std::shared_ptr<const Entry>> entries_{128};
  Lru<Family> families_{128};
};

}  // namespace torch_tpu::execute
