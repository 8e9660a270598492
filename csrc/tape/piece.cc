#include "tape/piece.h"

#include <limits>

namespace torch_tpu::tape {

Piece::Piece(const Recording& recording, int begin, int end)
    : begin(begin), end(end), nodes(std::span(recording.nodes).subspan(begin, end - begin)) {
  constexpr int kUnseen = std::numeric_limits<int>::max();
  std::vector<int> codes(recording.slots.size(), kUnseen);
  results.reserve(nodes.size());
  wiring.reserve(2 * nodes.size());
  for (const Node& node : nodes) {
    key.Add(node.kernel->id).Add(node.recomputes());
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
}

}  // namespace torch_tpu::tape
