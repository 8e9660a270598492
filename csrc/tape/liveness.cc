#include "tape/liveness.h"

#include <algorithm>

namespace torch_tpu::graph {

Liveness::Liveness(const Recording& recording)
    : node_count_(static_cast<int>(recording.nodes.size())) {
  outlasts_.reserve(recording.slots.size());
  for (const DataRef& data : recording.slots) outlasts_.push_back(IsLive(data));
  is_wanted_ = outlasts_;
  for (size_t slot = is_wanted_.size(); slot-- > 0;) {
    if (is_wanted_[slot] && recording.previous[slot] >= 0) {
      is_wanted_[recording.previous[slot]] = true;
    }
  }
  Update(recording);
}

void Liveness::Update(const Recording& recording) {
  // Of the slots that rewriting adds, only numbers are shared with other recordings.
  for (const DataRef& data : recording.slots | std::views::drop(outlasts_.size())) {
    outlasts_.push_back(data->number.has_value());
  }
  last_use_.clear();
  last_use_.reserve(outlasts_.size());
  for (bool outlasts : outlasts_) last_use_.push_back(outlasts ? node_count_ : -1);

  for (int i = node_count_ - 1; i >= 0; --i) {
    const Node& node = recording.nodes[i];
    auto use = [&](int slot) { last_use_[slot] = std::max(last_use_[slot], i); };
    // An op that nothing depends on uses nothing.
    bool runs = node.checks_on_device;
    for (int slot : node.results()) {
      runs |= last_use_[slot] >= 0;
      if (is_wanted_[slot] && recording.previous[slot] >= 0) use(recording.previous[slot]);
    }
    if (runs) std::ranges::for_each(recording.OperandsOf(node), use);
  }
}

void Liveness::Keep(int slot) {
  outlasts_[slot] = true;
  last_use_[slot] = node_count_;
}

}  // namespace torch_tpu::graph
