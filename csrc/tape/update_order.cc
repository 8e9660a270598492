#include "tape/update_order.h"

#include <algorithm>

namespace torch_tpu::tape {
namespace {

// Puts each of the nodes from `first` on just before the first node that needs it.
class UpdateOrder {
 public:
  UpdateOrder(const Recording& recording, int first)
      : recording_(recording),
        first_(first),
        producers_(recording.slots.size(), -1),
        is_placed_(recording.nodes.size()) {
    for (int i = first; i < recording.node_count(); ++i) {
      for (int slot : recording.nodes[i].results()) producers_[slot] = i;
    }
    order_.reserve(recording.nodes.size());
  }

  // Places the nodes that fill a tensor with a number, if a later node updates that tensor.
  int PlaceInitialStates() {
    auto is_scalar = [&](int slot) { return recording_.slots[slot]->on_host.scalar.has_value(); };
    for (int replaced : recording_.previous) {
      int producer = replaced < 0 ? -1 : producers_[replaced];
      if (producer < 0 || is_placed_[producer]) continue;
      if (std::ranges::all_of(recording_.OperandsOf(recording_.nodes[producer]), is_scalar)) {
        is_placed_[producer] = true;
        order_.push_back(producer);
      }
    }
    std::ranges::sort(order_);
    return static_cast<int>(order_.size());
  }

  std::vector<int> PlaceTheRest() && {
    for (int i = 0; i < first_; ++i) order_.push_back(i);
    std::vector<bool> is_needed(recording_.nodes.size());
    for (int i = first_; i < recording_.node_count(); ++i) {
      ForEachSource(i, [&](int source) { is_needed[source] = true; });
    }
    for (int i = first_; i < recording_.node_count(); ++i) {
      if (!is_needed[i] && !is_placed_[i]) PlaceWithSources(i);
    }
    return std::move(order_);
  }

 private:
  template <typename Visit>
  void ForEachSource(int index, const Visit& visit) const {
    auto visit_slot = [&](int slot) {
      if (slot >= 0 && producers_[slot] >= 0) visit(producers_[slot]);
    };
    const Node& node = recording_.nodes[index];
    for (int slot : recording_.OperandsOf(node)) visit_slot(slot);
    for (int slot : node.results()) visit_slot(recording_.previous[slot]);
  }

  // The node and its sources keep the order that they had among themselves.
  void PlaceWithSources(int index) {
    auto begin = std::ssize(order_);
    order_.push_back(index);
    for (auto next = begin; next < std::ssize(order_); ++next) {
      ForEachSource(order_[next], [&](int source) {
        if (!is_placed_[source]) order_.push_back(source);
        is_placed_[source] = true;
      });
    }
    std::sort(order_.begin() + begin, order_.end());
  }

  const Recording& recording_;
  int first_;
  // By slot: the node that writes it, if that node is to be placed.
  std::vector<int> producers_;
  std::vector<bool> is_placed_;
  std::vector<int> order_;
};

}  // namespace

int OrderUpdatesByParameter(Recording& recording) {
  int first = recording.node_count();
  while (first > 0 && recording.nodes[first - 1].phase == Phase::kOptimizer) --first;
  // Ranks that have cut in other places would put their collectives in other orders.
  auto is_collective = [](const Node& node) { return node.collective != nullptr; };
  if (first == recording.node_count() ||
      std::ranges::any_of(recording.nodes | std::views::drop(first), is_collective))
    return 0;

  UpdateOrder order(recording, first);
  int initial_states = order.PlaceInitialStates();
  std::vector<Node> nodes;
  nodes.reserve(recording.nodes.size());
  for (int index : std::move(order).PlaceTheRest()) {
    nodes.push_back(std::move(recording.nodes[index]));
  }
  recording.nodes = std::move(nodes);
  return initial_states;
}

}  // namespace torch_tpu::tape
