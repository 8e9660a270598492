#include "tape/changing_loops.h"

#include <unordered_map>
#include <unordered_set>

namespace torch_tpu::tape {
namespace {

// A detector runs its head on five levels of features, whose shapes are fixed and need no padding.
constexpr int kLeastReadsOfWeight = 6;

// Returns the float arrays that the nodes read again and again. It returns none if the nodes mostly
// read other arrays from outside, as layers do that have weights of their own and share a mask.
std::unordered_set<int> WeightsOfLoop(const Recording& recording, std::span<const Node> nodes) {
  std::unordered_map<int, int> reads;
  for (const Node& node : nodes) {
    for (int slot : recording.OperandsOf(node)) {
      const Type& type = recording.slots[slot]->type();
      if (!type.shape.empty() && c10::isFloatingType(type.dtype)) ++reads[slot];
    }
  }
  std::unordered_set<int> weights;
  int reads_of_weights = 0;
  for (auto [slot, count] : reads) {
    if (count < kLeastReadsOfWeight) continue;
    weights.insert(slot);
    reads_of_weights += count;
  }
  for (const Node& node : nodes) {
    for (int slot : node.results()) reads.erase(slot);
  }
  int other_reads = 0;
  for (auto [slot, count] : reads) other_reads += weights.contains(slot) ? 0 : count;
  return reads_of_weights > other_reads ? weights : std::unordered_set<int>();
}

}  // namespace

std::vector<Segment> FindChangingRounds(const Recording& recording, const std::vector<Item>& items,
                                        int begin, int end) {
  std::unordered_set<int> weights =
      WeightsOfLoop(recording, std::span(recording.nodes).subspan(begin, end - begin));
  if (weights.empty()) return {{end, false}};

  std::vector<Item> without_shapes = items;
  for (int i = begin; i < end; ++i) {
    const Node& node = recording.nodes[i];
    Hash key = Hash(node.kernel->op).Add(node.kernel->structure).Add(static_cast<int>(node.phase));
    for (int slot : recording.OperandsOf(node)) {
      if (weights.contains(slot)) key.Add(slot);
    }
    without_shapes[i].key = Hash::Bucket()(key);
  }
  std::vector<Round> known;
  return BlockFinder(std::move(without_shapes)).FindRounds(begin, end, known);
}

}  // namespace torch_tpu::tape
