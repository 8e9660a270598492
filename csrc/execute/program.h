#pragma once

#include <algorithm>
#include <memory>
#include <string>
#include <vector>

#include "tape/liveness.h"
#include "tape/piece.h"

namespace torch_tpu::execute {

using namespace tape;  // NOLINT(google-build-using-namespace)

// What is asked of a piece: a flag per result, and a flag per node for its checks.
struct Demand {
  // The demand if nothing fails.
  static Demand Of(const Piece& piece, const Liveness& liveness);

  std::vector<bool> results;
  std::vector<bool> checks;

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
