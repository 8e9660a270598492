#include "tape/divider.h"

#include <algorithm>
#include <set>

#include "tape/changing_loops.h"
#include "tape/sampler.h"
#include "tape/update_order.h"

namespace torch_tpu::tape {
namespace {

std::vector<Item> ItemsOf(const Recording& recording) {
  std::vector<Item> items;
  items.reserve(recording.nodes.size());
  std::vector<int> producers(recording.slots.size(), -1);
  for (int i = 0; const Node& node : recording.nodes) {
    for (int slot : recording.OperandsOf(node)) {
      int producer = producers[slot];
      bool is_near = producer >= 0 && i - producer <= Item::kMostReach;
      if (is_near && recording.nodes[producer].phase == node.phase) {
        items[producer].reach = i - producer;
      }
    }
    for (int slot : node.results()) producers[slot] = i;
    uint64_t key = Hash::Bucket()(node.kernel->id) + static_cast<uint64_t>(node.phase);
    items.push_back({key, node.kernel->cost, /*reach=*/0});
    ++i;
  }
  return items;
}

// Adds the further places at which a program has to end, the last of which is the recording's end.
//
// Activation checkpointing saves memory only if XLA neither reuses the forward pass's results, nor
// recomputes them early. So each recomputation begins a new program.
std::set<int> RequiredEnds(const Recording& recording, std::set<int> ends) {
  for (int i = 1; i < recording.node_count(); ++i) {
    const Node& before = recording.nodes[i - 1];
    if (before.ends_piece || (recording.nodes[i].recomputes() && !before.recomputes()))
      ends.insert(i);
  }
  ends.erase(0);
  ends.insert(recording.node_count());
  return ends;
}

std::vector<Segment> FindPieces(const Recording& recording, const std::set<int>& required_ends,
                                std::vector<Round>& known) {
  std::vector<Item> items = ItemsOf(recording);
  BlockFinder finder(items);
  std::vector<Segment> pieces;
  for (int begin = 0; int end : required_ends) {
    std::vector<Segment> rounds;
    for (int first = begin; const Segment& segment : finder.FindRounds(begin, end, known)) {
      if (segment.repeats || finder.CostOf(first, segment.end) < BlockFinder::kLeastSaving) {
        rounds.push_back(segment);
      } else {
        std::ranges::move(FindChangingRounds(recording, items, first, segment.end),
                          std::back_inserter(rounds));
      }
      first = segment.end;
    }
    std::ranges::move(finder.JoinIntoBlocks(begin, rounds, BlockSize::kQuickCompile),
                      std::back_inserter(pieces));
    pieces.back().repeats |= end < recording.node_count();
    begin = end;
  }
  return pieces;
}

bool IsSmall(const Recording& recording) {
  int64_t cost = 0;
  for (const Node& node : recording.nodes) {
    if (node.recomputes() || node.ends_piece) return false;
    cost += node.kernel->cost;
  }
  return cost < BlockFinder::kLeastSaving;
}

}  // namespace

int Divider::FindBoundary(const Recording& recording) {
  std::vector<Round> known = known_;
  std::set<int> ends = RequiredEnds(recording, ragged_loops_.Bounds(recording));
  std::vector<Segment> pieces = FindPieces(recording, ends, known);
  // The last block stays on the tape. Python may still hold its temporary tensors, which would be
  // further outputs of its program.
  while (!pieces.empty() && !pieces.back().repeats) pieces.pop_back();
  if (pieces.size() < 2) return 0;
  pieces.pop_back();

  // An endless loop over batches of ever new shapes finds ever new rounds.
  constexpr ptrdiff_t kMostKnown = 16;
  known_.assign(known.end() - std::min(std::ssize(known), kMostKnown), known.end());
  for (const Segment& piece : pieces) planned_ends_.push_back(piece.end);
  return planned_ends_.back();
}

void Divider::Divide(Recording& recording, int required_end) {
  if (!planned_ends_.empty()) {
    recording.ends = std::exchange(planned_ends_, {});
    return;
  }
  std::vector<Round> known = std::exchange(known_, {});
  int initial_states = OrderUpdatesByParameter(recording);
  std::set<int> ends = EndsOfSampler(recording);
  ends.merge(ragged_loops_.Bounds(recording));
  bool must_divide = initial_states > 0 || required_end > 0 || !ends.empty();
  if (!must_divide && known.empty() && IsSmall(recording)) return;
  ends.insert({initial_states, initial_states + std::min(required_end, recording.node_count())});
  for (const Segment& piece : FindPieces(recording, RequiredEnds(recording, ends), known)) {
    recording.ends.push_back(piece.end);
  }
}

}  // namespace torch_tpu::tape
