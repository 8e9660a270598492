#include "execute/barriers.h"

#include <algorithm>

namespace torch_tpu::execute {

std::map<size_t, std::set<int>> FindBarriers(const Piece& piece, const Demand& demand) {
  std::map<size_t, std::set<int>> barriers;
  if (std::ranges::none_of(piece.nodes, &Node::recomputes)) return barriers;

  // Going backwards, so that no barrier holds on to a value that nothing needs.
  std::vector<bool> is_needed = demand.results;
  std::set<int> operands;
  std::set<int>* next_barrier = nullptr;
  std::vector<bool> is_needed_past_barrier;
  std::span wiring(piece.wiring);
  int end = static_cast<int>(piece.results.size());
  for (size_t i = piece.nodes.size(); i-- > 0;) {
    const Node& node = piece.nodes[i];
    int begin = end - node.result_count();
    bool runs = demand.checks[i];
    for (int result = begin; result < end; ++result) {
      runs |= is_needed[result];
      if (next_barrier && is_needed_past_barrier[result]) next_barrier->insert(result);
    }
    for (int code : wiring.last(runs ? node.operand_count : 0)) {
      if (code >= 0) is_needed[code] = true;
      if (node.recomputes()) operands.insert(code);
    }
    if (node.recomputes() && (i == 0 || !piece.nodes[i - 1].recomputes())) {
      std::erase_if(operands, [&](int code) { return code >= begin; });
      next_barrier = &(barriers[i] = std::exchange(operands, {}));
      is_needed_past_barrier = is_needed;
    }
    wiring = wiring.first(wiring.size() - node.operand_count);
    end = begin;
  }
  return barriers;
}

}  // namespace torch_tpu::execute
