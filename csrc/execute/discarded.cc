#include "execute/discarded.h"

#include <algorithm>

namespace torch_tpu::execute {

std::vector<int> FindDiscardedRounds(const Recording& recording, const Liveness& liveness,
                                     Discarded discarded) {
  if (discarded == Discarded::kSkipped) return {};
  int count = static_cast<int>(recording.nodes.size());
  std::vector<bool> is_read(recording.slots.size());
  for (int slot : recording.operands) is_read[slot] = true;
  auto outlasts = [&](int slot) { return liveness.IsNeededFrom(slot, count); };
  auto is_used = [&](int slot) { return is_read[slot] || outlasts(slot); };

  std::vector<int> rounds;
  bool has_live_result = false;
  for (int i = 0; i < count; ++i) {
    const Node& node = recording.nodes[i];
    has_live_result |= std::ranges::any_of(node.results(), outlasts);
    if (node.kernel->id != recording.nodes.back().kernel->id) continue;
    if (std::ranges::any_of(node.results(), is_used)) continue;
    if (has_live_result && discarded == Discarded::kRunIfAlone) return {};
    rounds.push_back(i);
  }
  return rounds;
}

}  // namespace torch_tpu::execute
