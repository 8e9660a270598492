#pragma once

#include <algorithm>
#include <memory>
#include <string>
#include <vector>

#include "tape/recording.h"

namespace torch_tpu::graph {

// A run of consecutive nodes, renumbered so that equal runs have equal keys. The key covers the
// kernels and their wiring, and neither values nor which results are still wanted.
struct Piece {
  Piece(const Recording& recording, int begin, int end);

  int begin;
  int end;
  std::span<const Node> nodes;
  // The slots that it reads from outside, in order of first use, and the slots that it writes.
  std::vector<int> inputs;
  std::vector<int> results;
  // For all operands in turn: an index into `results`, or the complement of one into `inputs`.
  std::vector<int> wiring;
  Hash key;
};

// What is asked of a piece: a flag per result, and a flag per node for its checks.
struct Demand {
  std::vector<bool> results;
  std::vector<bool> checks;

  bool IsEmpty() const {
    return std::ranges::none_of(results, std::identity()) &&
           std::ranges::none_of(checks, std::identity());
  }
};

// A piece with the ops that one demand needs, and how to call its executable. If any checks are
// demanded, a last output holds the verdict of each.
struct Program {
  Demand provides;
  std::vector<int> arguments;  // Indices into the piece's inputs.
  std::vector<int> outputs;    // Indices into the piece's results.
  std::vector<int> donated;    // Indices into `arguments`.

  int verdicts = 0;

  Hash text_hash;
  // Whether an execution of it has been seen to succeed.
  mutable bool has_run = false;
};
using ProgramRef = std::shared_ptr<const Program>;

struct Assembly {
  Program program;
  std::string stablehlo;
};
Assembly Assemble(const Recording& recording, const Piece& piece, const Demand& demand);

}  // namespace torch_tpu::graph
