#include "tape/ragged_loops.h"

#include <algorithm>

namespace torch_tpu::tape {
namespace {

constexpr size_t kMostKnownRounds = 32;
constexpr size_t kLongestRound = 256;

// Whether the op only makes a new array, as `zeros` does.
bool ReadsNoArray(const Recording& recording, const Node& node) {
  return std::ranges::all_of(recording.OperandsOf(node), [&](int slot) {
    return recording.slots[slot]->on_host.scalar.has_value();
  });
}

// A round begins where it first touches its segment. In a backward pass, it is also known by the
// indices that it is the first to read.
std::vector<int> BeginsOfRounds(const Recording& recording) {
  std::vector<int> begins;
  std::set<int> seen;
  for (int i = 0; i < recording.node_count(); ++i) {
    const Node& node = recording.nodes[i];
    bool is_first = node.segment_rows.has_value();
    if (node.phase != Phase::kBackward) {
      if (is_first) begins.push_back(i);
      continue;
    }
    for (int slot : recording.OperandsOf(node))
      is_first |= recording.slots[slot]->is_sized_by_values && seen.insert(slot).second;
    if (!is_first) continue;
    // The zeros that a gradient is scattered into have that round's size.
    bool follows_zeros = i > 0 && ReadsNoArray(recording, recording.nodes[i - 1]) &&
                         (begins.empty() || begins.back() < i - 1);
    begins.push_back(follows_zeros ? i - 1 : i);
  }
  return begins;
}

}  // namespace

std::set<int> RaggedLoops::Bounds(const Recording& recording) {
  std::vector<int> begins = BeginsOfRounds(recording);
  // Ops such as one `x[mask]` are no loop.
  if (begins.size() == 1 && recording.nodes[begins[0]].segment_rows.value_or(0) == 0)
    begins.clear();
  // A round that finds its indices with `nonzero` has to wait for their count, and so follows a
  // cut.
  auto is_sized = [&](int slot) { return recording.slots[slot]->is_sized_by_values; };
  bool follows_count = std::ranges::any_of(recording.nodes[0].results(), is_sized);
  if (follows_count && (begins.empty() || begins[0] > 0)) begins.insert(begins.begin(), 0);

  std::vector<Ops> spans(begins.size());
  for (size_t k = 0; k < begins.size(); ++k) {
    int end = k + 1 < begins.size() ? begins[k + 1] : recording.node_count();
    Ops& ops = spans[k];
    for (int i = begins[k]; i < end; ++i) ops.push_back(recording.nodes[i].kernel->op);
    // The tape may end in the middle of any other round.
    if (end < recording.node_count() || (follows_count && k == 0)) Learn(ops);
  }

  std::set<int> bounds(begins.begin(), begins.end());
  for (size_t k = 0; k < begins.size(); ++k) {
    size_t length = MatchRound(spans[k]);
    if (length < spans[k].size()) bounds.insert(begins[k] + static_cast<int>(length));
  }
  bounds.erase(0);
  return bounds;
}

void RaggedLoops::Learn(const Ops& ops) {
  Ops before = std::exchange(latest_, ops);
  bool is_like_before = !before.empty() && before[0] == ops[0] &&
                        std::abs(std::ssize(ops) - std::ssize(before)) <= std::ssize(before) / 4;
  if (!is_like_before || ops.size() > kLongestRound || std::ranges::count(rounds_, ops) > 0) return;
  if (rounds_.size() == kMostKnownRounds) rounds_.erase(rounds_.begin());
  rounds_.push_back(ops);
}

size_t RaggedLoops::MatchRound(const Ops& ops) const {
  size_t longest = 0;
  for (const Ops& round : rounds_) {
    size_t common = std::ranges::mismatch(round, ops).in1 - round.begin();
    // A loop's last round lacks the few ops that prepare the next one.
    size_t slack = round.size() / 4;
    bool is_last = ops.size() > round.size() + slack && common + slack >= round.size();
    if (common == round.size() || is_last) longest = std::max(longest, common);
  }
  return longest;
}

}  // namespace torch_tpu::tape
