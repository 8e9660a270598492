#pragma once

#include <memory>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "base/hash.h"
#include "graph/data.h"
#include "hlo/check.h"

namespace torch_tpu::graph {

// The call that a kernel was made for, as the user sees it. It serves only to explain.
struct Origin {
  std::string op;
  std::vector<Type> inputs;
  std::vector<Type> results;
  // The arguments that are part of the program: their names, and their values as text.
  std::vector<std::pair<std::string, std::string>> constants;
};

// One op for one combination of shapes, strides and dtypes, lowered to a StableHLO function from
// whole storages to whole storages.
struct Kernel {
  struct Result {
    TypeRef type;
    // The operand whose storage this result replaces, or -1.
    int overwrites = -1;
  };

  // Everything that follows "func.func @name". It returns `results`, then one pair per check.
  std::string definition;
  std::vector<Result> results;
  std::vector<hlo::Check> checks;
  // The text of other functions that it calls, whose names are made from their hashes.
  std::set<std::string> libraries;

  Hash id;  // Of all the above.
  Hash op;  // Of the op's name alone.
  std::shared_ptr<const Origin> origin;

  // The same function, for padding it. A kernel that is padded already has none.
  hlo::Region body;
  Hash form;
};
using KernelRef = std::shared_ptr<const Kernel>;

// One call of a kernel. Its operands and results are slots of the recording.
struct Node {
  KernelRef kernel;
  int first_operand;
  int operand_count;
  int first_result;
  // Activation checkpointing is running this op a second time.
  bool recomputes;
  // Null unless somebody watches.
  const Site* site;

  int result_count() const { return static_cast<int>(kernel->results.size()); }
};

// The ops since the last cut, in program order.
struct Recording {
  std::vector<Node> nodes;
  std::vector<int> operands;
  std::vector<DataRef> slots;

  std::span<const int> OperandsOf(const Node& node) const {
    return std::span(operands).subspan(node.first_operand, node.operand_count);
  }
};

}  // namespace torch_tpu::graph
