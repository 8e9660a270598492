// Donation lets a program write a result into the buffer of an input, so that updating a tensor
// takes no new memory. A kernel says which results may reuse which operands. The program's text
// then pairs inputs with outputs, and each launch gives up those inputs that nothing else needs.
#pragma once

#include "execute/program.h"
#include "tape/liveness.h"

namespace torch_tpu::execute {

// Returns, for each of the piece's results, the input whose buffer it takes over, or -1.
std::vector<int> ChooseAliases(const Piece& piece, const Demand& demand);

struct Donation {
  // The slots whose buffers the launch consumes.
  std::vector<int> slots;
  // The indices of the arguments that the program could consume, but must keep.
  std::vector<int64_t> kept_arguments;
};

Donation ChooseDonation(const Recording& recording, const Liveness& liveness, const Piece& piece,
                        const Program& program);

}  // namespace torch_tpu::execute
