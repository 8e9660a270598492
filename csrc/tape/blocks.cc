#include "tape/blocks.h"

#include <algorithm>
#include <functional>
#include <numeric>
#include <ranges>

namespace torch_tpu::tape {
namespace {

constexpr int kLeastBlockCost = 192;
constexpr int kLeastLargeBlockCost = 1024;
// Fewer rounds are divided only if that saves several times the least saving.
constexpr int kLeastRounds = 5;
// An op is recognized by the ops after it too, up to this cost. That tells the norm before
// attention from the norm before the feed-forward part.
constexpr int kLookaheadCost = 48;

}  // namespace

// An op at which rounds could begin, and what dividing there would give.
struct BlockFinder::Anchor {
  std::vector<int> places;
  // For each place but the last: whether the ops up to the next place occur more than once.
  std::vector<bool> repeats;
  // The cost of the rounds that need no compilation of their own.
  int64_t saving = 0;
  // The launches, and the values that pass between them, per unit of cost.
  double overhead = 0;
  bool is_worth_it = false;
};

BlockFinder::BlockFinder(std::vector<Item> items)
    : hashes_(items.size() + 1),
      costs_(items.size() + 1),
      crossings_(items.size() + 1),
      powers_(items.size() + 1, 1) {
  constexpr uint64_t kMultiplier = 0x9e3779b97f4a7c15;
  for (size_t i = 0; i < items.size(); ++i) {
    hashes_[i + 1] = hashes_[i] * kMultiplier + items[i].key;
    powers_[i + 1] = powers_[i] * kMultiplier;
    costs_[i + 1] = costs_[i] + items[i].cost;
    ++crossings_[i + 1];
    --crossings_[i + 1 + items[i].reach];
  }
  std::partial_sum(crossings_.begin(), crossings_.end(), crossings_.begin());
}

Round BlockFinder::RoundOf(int begin, int end) const {
  return {hashes_[end] - hashes_[begin] * powers_[end - begin], end - begin};
}

int BlockFinder::MatchRound(int begin, int end, const std::vector<Round>& known) const {
  int longest = 0;
  for (const Round& round : known) {
    bool fits = round.length > longest && begin + round.length <= end;
    if (fits && RoundOf(begin, begin + round.length) == round) longest = round.length;
  }
  return longest;
}

BlockFinder::Anchor BlockFinder::Evaluate(std::vector<int> places, int end) const {
  // The last round has no anchor after it.
  int last = places.back();
  int last_length = last - places[places.size() - 2];
  bool has_last_round = last + last_length <= end &&
                        RoundOf(last, last + last_length) == RoundOf(last - last_length, last);
  if (has_last_round) places.push_back(last + last_length);

  std::vector<std::pair<uint64_t, size_t>> segments;
  for (size_t i = 0; i + 1 < places.size(); ++i) {
    segments.emplace_back(RoundOf(places[i], places[i + 1]).hash, i);
  }
  std::ranges::sort(segments);

  Anchor anchor{.repeats = std::vector<bool>(segments.size())};
  int rounds = 0;
  int64_t cost_of_rounds = 0;
  for (size_t k = 0; k < segments.size(); ++k) {
    auto [hash, i] = segments[k];
    bool came_before = k > 0 && segments[k - 1].first == hash;
    bool comes_again = k + 1 < segments.size() && segments[k + 1].first == hash;
    if (!came_before && !comes_again) continue;
    int64_t cost = CostOf(places[i], places[i + 1]);
    anchor.repeats[i] = true;
    anchor.saving += came_before ? cost : 0;
    cost_of_rounds += cost;
    ++rounds;
  }

  // Where much of the sequence does not repeat, the rest most likely repeats by chance, as when
  // two batches have one length. The next recording would then be divided in other places.
  bool is_regular = 4 * cost_of_rounds >= 3 * CostOf(places.front(), places.back());
  int64_t least_saving = rounds >= kLeastRounds ? kLeastSaving : 4 * kLeastSaving;
  anchor.is_worth_it = is_regular && anchor.saving >= least_saving;
  if (anchor.is_worth_it) {
    int crossing = crossings_[places[1]];
    anchor.overhead =
        static_cast<double>((1 + crossing) * rounds) / static_cast<double>(cost_of_rounds);
  }
  anchor.places = std::move(places);
  return anchor;
}

std::vector<BlockFinder::Anchor> BlockFinder::FindAnchors(int begin, int end) const {
  if (CostOf(begin, end) < kLeastSaving) return {};
  std::vector<std::pair<uint64_t, int>> ops;
  ops.reserve(end - begin);
  for (int place = begin, ahead = begin; place < end; ++place) {
    while (ahead < end && CostOf(place, ahead) < kLookaheadCost) ++ahead;
    ops.emplace_back(RoundOf(place, ahead).hash, place);
  }
  std::ranges::sort(ops);

  std::vector<Anchor> anchors;
  for (auto first = ops.begin(); first != ops.end();) {
    auto last = std::find_if(first, ops.end(), [&](auto op) { return op.first != first->first; });
    if (last - first > 1 && CostOf(first->second, end) >= kLeastSaving) {
      auto places = std::ranges::subrange(first, last) | std::views::values;
      Anchor anchor = Evaluate({places.begin(), places.end()}, end);
      if (anchor.is_worth_it) anchors.push_back(std::move(anchor));
    }
    first = last;
  }
  return anchors;
}

std::vector<Segment> BlockFinder::FindRounds(int begin, int end, std::vector<Round>& known) const {
  std::vector<Segment> segments;
  while (int length = MatchRound(begin, end, known)) segments.push_back({begin += length, true});
  std::vector<Anchor> anchors = FindAnchors(begin, end);
  if (anchors.empty()) {
    if (begin < end) segments.push_back({end, false});
    return segments;
  }

  // Of the anchors that save about the most, take the one whose programs run fastest.
  int64_t most = std::ranges::max_element(anchors, {}, &Anchor::saving)->saving;
  const Anchor& best = *std::ranges::min_element(anchors, {}, [&](const Anchor& anchor) {
    return std::tuple(anchor.saving < most - int64_t{2} * kLeastBlockCost, anchor.overhead,
                      anchor.places[0]);
  });
  // What lies before, between and after these rounds may have rounds of its own.
  auto search_up_to = [&](int place) {
    if (begin < place)
      std::ranges::move(FindRounds(begin, place, known), std::back_inserter(segments));
  };
  for (size_t i = 0; i < best.repeats.size(); ++i) {
    if (!best.repeats[i]) continue;
    search_up_to(best.places[i]);
    begin = best.places[i + 1];
    segments.push_back({begin, true});
    Round round = RoundOf(best.places[i], begin);
    if (std::ranges::count(known, round) == 0) known.push_back(round);
  }
  search_up_to(end);
  return segments;
}

std::vector<Segment> BlockFinder::JoinIntoBlocks(int begin, const std::vector<Segment>& rounds,
                                                 BlockSize size) const {
  int full_cost = size == BlockSize::kQuickCompile ? kLeastBlockCost : kLeastLargeBlockCost;
  std::vector<Segment> blocks;
  for (auto first = rounds.begin(); first != rounds.end(); ++first) {
    if (!first->repeats) {
      blocks.push_back(*first);
      begin = first->end;
      continue;
    }
    // The last rounds of a loop go in groups of two smaller sizes. So a loop needs at most three
    // programs, whatever its count is.
    auto last = std::find_if_not(first, rounds.end(), std::mem_fn(&Segment::repeats));
    for (int least_cost : {full_cost, full_cost / 8, 0}) {
      for (auto round = first; round != last; ++round) {
        if (CostOf(begin, round->end) < least_cost) continue;
        blocks.push_back({round->end, least_cost == full_cost});
        begin = round->end;
        first = round + 1;
      }
    }
    first = last - 1;
  }
  return blocks;
}

}  // namespace torch_tpu::tape
