#pragma once

#include <map>

#include "execute/program.h"

namespace torch_tpu::execute {

// Activation checkpointing saves memory only if XLA neither reuses the forward pass's results, nor
// recomputes them before the gradients that need them have come. So each recomputation starts at an
// optimization barrier. Its operands pass through that barrier, and so does whatever has been
// computed since the last one.
//
// Returns those values, as the piece's wiring names them, by the index of the node that follows.
std::map<size_t, std::set<int>> FindBarriers(const Piece& piece, const Demand& demand);

}  // namespace torch_tpu::execute
