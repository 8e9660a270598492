#include "tape/piece.h"

#include <algorithm>
#include <limits>
#include <utility>

namespace torch_tpu::tape {

Piece::Piece(const Recording& recording, int begin, int end)
    : begin(begin), end(end), nodes(std::span(recording.nodes).subspan(begin, end - begin)) {
  constexpr int kUnseen = std::numeric_limits<int>::max();
  // A recording may have thousands of pieces, so they share this table, and each leaves it clean.
  thread_local std::vector<int> shared_codes;
  std::vector<int>& codes = shared_codes;
  if (codes.size() < recording.slots.size()) codes.resize(recording.slots.size(), kUnseen);
  inputs.reserve(nodes.size() + 2);
  results.reserve(nodes.size());
  wiring.reserve(2 * nodes.size());
  for (const Node& node : nodes) {
    key.Add(node.kernel->id);
    if (node.collective) collective = node.collective.get();
    for (int slot : recording.OperandsOf(node)) {
      if (codes[slot] == kUnseen) {
        codes[slot] = ~static_cast<int>(inputs.size());
        inputs.push_back(slot);
      }
      wiring.push_back(codes[slot]);
      key.Add(codes[slot]);
    }
    for (int i = 0; i < node.result_count(); ++i) {
      codes[node.first_result + i] = static_cast<int>(results.size());
      results.push_back(node.first_result + i);
    }
  }
  for (int slot : inputs) codes[slot] = kUnseen;
  for (int slot : results) codes[slot] = kUnseen;
  if (!std::ranges::is_sorted(results)) {
    sorted_results_ = results;
    std::ranges::sort(sorted_results_);
  }
}

bool Piece::Writes(int slot) const {
  return std::ranges::binary_search(sorted_results_.empty() ? results : sorted_results_, slot);
}

std::vector<Piece> PiecesOf(const Recording& recording, const std::vector<int>& ends) {
  std::vector<Piece> pieces;
  pieces.reserve(ends.size());
  if (ends.empty()) pieces.emplace_back(recording, 0, recording.node_count());
  for (int begin = 0; int end : ends)
    pieces.emplace_back(recording, std::exchange(begin, end), end);
  return pieces;
}

}  // namespace torch_tpu::tape
