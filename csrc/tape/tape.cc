#include "tape/tape.h"

#include <c10/util/SmallVector.h>

#include "base/activity.h"
#include "tape/unfuse.h"

namespace torch_tpu::tape {

std::span<const DataRef> Tape::Append(const Op& op) {
  recording_.trains |= op.trains || op.phase != Phase::kOther;
  int first_operand = static_cast<int>(recording_.operands.size());
  for (auto [data, is_scalar] : op.operands) {
    int slot = is_scalar ? recording_.AddSlot(DataRef::reclaim_copy(data)) : SlotOf(*data);
    recording_.operands.push_back(slot);
  }
  const std::vector<Kernel::Result>& results = op.kernel->results;
  c10::SmallVector<int, 4> previous(results.size(), -1);
  for (size_t i = 0; i < op.previous.size(); ++i) {
    if (op.previous[i]) previous[i] = SlotOf(*op.previous[i]);
  }

  int first_result = static_cast<int>(recording_.slots.size());
  for (int i = 0; i < std::ssize(results); ++i) {
    Data::Recorded state{thread(), first_result + i};
    recording_.AddSlot(c10::make_intrusive<Data>(results[i].type, state), previous[i]);
  }
  recording_.nodes.push_back({op.kernel, first_operand, static_cast<int>(op.operands.size()),
                              first_result, op.phase, op.checks_on_device, op.ends_piece,
                              CurrentSite(), op.collective, op.is_detached, op.segment_rows});
  recording_.collectives += op.collective != nullptr;
  return std::span(recording_.slots).subspan(first_result);
}

int Tape::SlotOf(Data& data) {
  if (const auto* recorded = data.As<Data::Recorded>()) return recorded->slot;
  auto [entry, is_new] = input_slots_.emplace(&data, static_cast<int>(recording_.slots.size()));
  if (is_new) recording_.AddSlot(DataRef::reclaim_copy(&data));
  return entry->second;
}

int Tape::OpsUpTo(int slot) const {
  auto later = std::ranges::upper_bound(recording_.nodes, slot, {}, &Node::first_result);
  return static_cast<int>(later - recording_.nodes.begin());
}

Recording Tape::Cut(int count, bool is_between_blocks) {
  Recording cut = std::exchange(recording_, {.thread = thread()});
  recording_.trains = cut.trains && count < cut.node_count();
  input_slots_.clear();
  cut_ops_ += count;
  if (!is_between_blocks) old_ops_ = cut_ops_;
  // The next recording is most likely as long as this one.
  recording_.nodes.reserve(cut.nodes.size());
  recording_.operands.reserve(cut.operands.size());
  recording_.slots.reserve(cut.slots.size());
  recording_.previous.reserve(cut.slots.size());

  for (const Node& node : std::span(cut.nodes).first(count)) {
    for (int slot : node.results()) cut.slots[slot]->Become(Data::Unwritten());
  }
  for (const Node& node : std::span(cut.nodes).subspan(count)) CarryOver(cut, node);

  // Slots are added in program order, so those that only the later ops use are the last ones.
  const Node& last = cut.nodes[count - 1];
  cut.operands.resize(last.first_operand + last.operand_count);
  cut.slots.resize(last.first_result + last.result_count());
  cut.previous.resize(cut.slots.size());
  cut.nodes.resize(count);
  cut.collectives -= recording_.collectives;

  cut.ticket = NewTicket(TicketsToUnfuse(cut));
  for (const Node& node : cut.nodes) {
    for (int slot : node.results()) cut.slots[slot]->SetTicket(cut.ticket);
    if (node.collective) node.collective->ticket = cut.ticket;
  }
  return cut;
}

void Tape::CarryOver(const Recording& old, const Node& node) {
  Node& carried = recording_.nodes.emplace_back(node);
  recording_.collectives += node.collective != nullptr;
  carried.first_operand = static_cast<int>(recording_.operands.size());
  for (int slot : old.OperandsOf(node)) {
    const DataRef& data = old.slots[slot];
    recording_.operands.push_back(data->on_host.scalar ? recording_.AddSlot(data) : SlotOf(*data));
  }
  std::vector<int> previous;
  for (int slot : node.results()) {
    previous.push_back(old.previous[slot] < 0 ? -1 : SlotOf(*old.slots[old.previous[slot]]));
  }

  carried.first_result = static_cast<int>(recording_.slots.size());
  for (int i = 0; i < node.result_count(); ++i) {
    const DataRef& result = old.slots[node.first_result + i];
    result->Become(Data::Recorded{thread(), recording_.AddSlot(result, previous[i])});
  }
}

}  // namespace torch_tpu::tape
