#pragma once

#include <memory>
#include <set>
#include <string>
#include <vector>

#include "base/hash.h"
#include "base/interpreter.h"
#include "hlo/check.h"
#include "hlo/evaluate.h"
#include "hlo/guard.h"
#include "tape/blocks.h"

namespace torch_tpu::tape {

// The call that a kernel was made for, as the user sees it. Only reports and errors use it.
struct Origin {
  std::string op;
  std::vector<Type> inputs;
  std::vector<Type> results;
  // The arguments that are part of the program: their names, and their values as text.
  std::vector<std::pair<std::string, std::string>> constants;
  // The line that the op was lowered for, if that happened while compiling was forbidden.
  const Site* site = nullptr;
};

struct Parts;

// One op for one combination of shapes, strides and dtypes, lowered to a StableHLO function from
// whole storages to whole storages.
struct Kernel {
  struct Result {
    std::shared_ptr<const Type> type;
    // The operand whose buffer this result may take over, or -1.
    int reuses = -1;
  };

  // The text that follows "func.func @name". It returns `results`, then a verdict per check.
  std::string definition;
  std::vector<Result> results;
  std::vector<hlo::Check> checks;
  // The operand that says whether the checks before this kernel have passed, or -1.
  int gate = -1;
  // The text of other functions that the kernel calls. Their names are made from their hashes.
  std::set<std::string> libraries;

  // A hash of all the fields above.
  Hash id;
  // A hash of the op's name alone.
  Hash op;
  std::shared_ptr<const Origin> origin;
  // Says which guards a program needs around a call of the function.
  hlo::ExposureRef exposure;
  // An estimate of the time to compile the function. See hlo/compile_cost.h.
  int cost = 1;
  // Whether the function has a matrix product or a convolution.
  bool has_products = false;

  // The function as instructions, which padding and partitioning rewrite. A padded kernel keeps
  // it only on a mesh.
  hlo::Region body;
  bool is_padded = false;
  // A hash of `body` without its extents, positions and constants.
  Hash structure;
  // For each result and verdict, how the host could compute it. Empty if the host can compute none.
  std::vector<std::optional<hlo::Derivation>> derivations;

  // If this is set, the tape takes these parts in the kernel's place, and the kernel has no body.
  std::shared_ptr<const Parts> parts;
};
using KernelRef = std::shared_ptr<const Kernel>;

Hash IdOf(const Kernel& kernel);
// Fills in the fields that follow from the kernel's function. Given a size, it divides a long
// function into parts if blocks repeat in it.
KernelRef Complete(Kernel kernel, std::optional<BlockSize> size);

}  // namespace torch_tpu::tape
