#pragma once

#include <ranges>
#include <span>
#include <vector>

#include "tape/collective_call.h"
#include "tape/data.h"
#include "tape/kernel.h"

namespace torch_tpu::tape {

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
  Phase phase;
  // Whether the kernel has checks that the host could not make.
  bool checks_on_device;
  // Set for a part of a long kernel that has been divided already.
  bool ends_piece;
  // The user's line. It is null unless a report or a dump is being made.
  const Site* site;
  // Null unless the op is a collective.
  CollectiveRef collective;
  // The op finishes an asynchronous collective.
  bool is_detached;
  // Set if the op is a loop's first to touch a segment: a slice by counts that the host has read.
  std::optional<int> segment_rows;

  int result_count() const { return static_cast<int>(kernel->results.size()); }
  auto results() const { return std::views::iota(first_result, first_result + result_count()); }
  bool recomputes() const { return phase == Phase::kRecomputation; }
};

// The ops of one thread between two cuts, each after those whose results it reads. Each array
// that they read or write has a slot, which keeps the array alive.
struct Recording {
  ThreadId thread = kNoThread;
  // Set at the cut. The results have the same ticket.
  Ticket ticket = kNoTicket;
  std::vector<Node> nodes;
  std::vector<int> operands;
  std::vector<DataRef> slots;
  // By slot: for an update in place, the slot of the value that it replaces, and otherwise -1.
  std::vector<int> previous;
  // Where each of the pieces ends that run as programs of their own. Empty means one piece.
  std::vector<int> ends;
  // If the recording is a whole training step in one piece: the ends that it would otherwise have.
  std::vector<int> ends_if_apart;
  // Whether any op belongs to a training step. Only a mesh needs to know.
  bool trains = false;
  int collectives = 0;
  // Why the tape was cut, for reports.
  const char* reason = "";

  int node_count() const { return static_cast<int>(nodes.size()); }
  bool HasChecksOnDevice() const { return std::ranges::any_of(nodes, &Node::checks_on_device); }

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

}  // namespace torch_tpu::tape
