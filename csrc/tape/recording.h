#pragma once

#include <memory>
#include <ranges>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "base/hash.h"
#include "hlo/check.h"
#include "hlo/guard.h"
#include "tape/data.h"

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
    // The operand whose buffer this result may take over, or -1.
    int reuses = -1;
  };

  // Everything that follows "func.func @name". It returns `results`, then a verdict per check.
  std::string definition;
  std::vector<Result> results;
  std::vector<hlo::Check> checks;
  // The operand that says whether the checks before this kernel have passed, or -1.
  int gate = -1;
  // The text of other functions that it calls, whose names are made from their hashes.
  std::set<std::string> libraries;

  Hash id;  // Of all the above.
  Hash op;  // Of the op's name alone.
  std::shared_ptr<const Origin> origin;
  // Which guards a program needs around a call of the function.
  hlo::ExposureRef exposure;

  // The same function, for padding it. A kernel that is padded already has none.
  hlo::Region body;
  Hash form;
  // For each result and verdict, how the host could compute it. Empty if it can compute none.
  std::vector<std::optional<hlo::Derivation>> derivations;
};
using KernelRef = std::shared_ptr<const Kernel>;

// The part of a training step in which an op is called.
enum class Phase : uint8_t {
  kOther,
  kBackward,
  // Activation checkpointing runs the op a second time, within a backward pass.
  kRecomputation,
  kOptimizer,
};

// One call of a kernel. Its operands and results are slots of the recording.
struct Node {
  KernelRef kernel;
  int first_operand;
  int operand_count;
  int first_result;
  ThreadId thread;
  Phase phase;
  // Whether the kernel has checks that the host could not make.
  bool checks_on_device;
  // Null unless somebody watches.
  const Site* site;

  int result_count() const { return static_cast<int>(kernel->results.size()); }
  auto results() const { return std::views::iota(first_result, first_result + result_count()); }
  bool recomputes() const { return phase == Phase::kRecomputation; }
};

// The ops since the last cut, in program order.
struct Recording {
  std::vector<Node> nodes;
  std::vector<int> operands;
  std::vector<DataRef> slots;
  // By slot: for an update in place, the slot of the value that it replaces, and otherwise -1.
  std::vector<int> previous;
  bool checks_on_device = false;

  int AddSlot(DataRef data, int replaced = -1) {
    slots.push_back(std::move(data));
    previous.push_back(replaced);
    return static_cast<int>(slots.size()) - 1;
  }

  // Makes `node` a call of another kernel, which has the same results.
  void Replace(Node& node, KernelRef kernel, const std::vector<int>& new_operands) {
    node.kernel = std::move(kernel);
    node.first_operand = static_cast<int>(operands.size());
    node.operand_count = static_cast<int>(new_operands.size());
    operands.insert(operands.end(), new_operands.begin(), new_operands.end());
  }

  std::span<const int> OperandsOf(const Node& node) const {
    return std::span(operands).subspan(node.first_operand, node.operand_count);
  }
};

}  // namespace torch_tpu::graph
