#include "tape/unfuse.h"

#include <unordered_map>

namespace torch_tpu::tape {
namespace {

Recording Excerpt(const Recording& whole, int begin, int end, Ticket ticket) {
  Recording part{.thread = whole.thread, .ticket = ticket, .trains = whole.trains};
  std::unordered_map<int, int> slots;
  auto slot_of = [&](int slot) {
    auto [entry, is_new] = slots.try_emplace(slot);
    if (is_new) entry->second = part.AddSlot(whole.slots[slot]);
    return entry->second;
  };
  for (const Node& node : std::span(whole.nodes).subspan(begin, end - begin)) {
    Node& copy = part.nodes.emplace_back(node);
    copy.first_operand = static_cast<int>(part.operands.size());
    for (int slot : whole.OperandsOf(node)) part.operands.push_back(slot_of(slot));
    for (int slot : node.results()) {
      if (whole.previous[slot] >= 0) slot_of(whole.previous[slot]);
    }
    copy.first_result = static_cast<int>(part.slots.size());
    for (int slot : node.results()) {
      int previous = whole.previous[slot];
      slots[slot] = part.AddSlot(whole.slots[slot], previous < 0 ? -1 : slots[previous]);
      whole.slots[slot]->SetTicket(ticket);
    }
    if (node.collective) {
      node.collective->ticket = ticket;
      ++part.collectives;
    }
  }
  for (int piece_end : whole.ends) {
    if (begin < piece_end && piece_end < end) part.ends.push_back(piece_end - begin);
  }
  if (!part.ends.empty()) part.ends.push_back(end - begin);
  return part;
}

std::vector<int> EndsOfParts(const Recording& recording) {
  std::vector<int> ends;
  for (int i = 1; i < recording.node_count(); ++i) {
    const Node& before = recording.nodes[i - 1];
    const Node& node = recording.nodes[i];
    if (before.collective || node.collective || before.is_detached != node.is_detached)
      ends.push_back(i);
  }
  ends.push_back(recording.node_count());
  return ends;
}

}  // namespace

int TicketsToUnfuse(const Recording& recording) {
  return recording.collectives > 0 ? static_cast<int>(EndsOfParts(recording).size()) : 0;
}

std::vector<Recording> Unfuse(const Recording& recording) {
  std::vector<int> ends = EndsOfParts(recording);
  Ticket ticket = recording.ticket - ends.size();
  std::vector<Recording> parts;
  parts.reserve(ends.size());
  for (int begin = 0; int end : ends) {
    parts.push_back(Excerpt(recording, std::exchange(begin, end), end, ticket++));
  }
  return parts;
}

bool IsDetached(const Recording& recording) {
  return recording.nodes[0].collective || recording.nodes[0].is_detached;
}

}  // namespace torch_tpu::tape
