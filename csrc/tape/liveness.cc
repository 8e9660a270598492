#include "tape/liveness.h"

#include <algorithm>

namespace torch_tpu::tape {

namespace {

bool IsLive(const DataRef& slot) { return slot.use_count() > 1; }

}  // namespace

Liveness::Liveness(const Recording& recording) : node_count_(recording.node_count()) {
  outlasts_.reserve(recording.slots.size());
  for (const DataRef& data : recording.slots) outlasts_.push_back(IsLive(data));
}

void Liveness::Start(const Recording& recording) {
  // At the cut, an earlier recording may have been all that kept an input alive.
  for (size_t slot = 0; slot < outlasts_.size(); ++slot) {
    const DataRef& data = recording.slots[slot];
    if (data->ticket() != recording.ticket) outlasts_[slot] = IsLive(data);
  }
  is_wanted_ = outlasts_;
  for (size_t slot = is_wanted_.size(); slot-- > 0;) {
    if (is_wanted_[slot] && recording.previous[slot] >= 0) {
      is_wanted_[recording.previous[slot]] = true;
    }
  }
  Update(recording);
}

void Liveness::Update(const Recording& recording) {
  // Replacing nodes adds slots.
  for (const DataRef& data : recording.slots | std::views::drop(outlasts_.size())) {
    outlasts_.push_back(IsLive(data));
  }
  last_use_.clear();
  last_use_.reserve(outlasts_.size());
  for (bool outlasts : outlasts_) last_use_.push_back(outlasts ? node_count_ : -1);

  for (int i = node_count_ - 1; i >= 0; --i) {
    const Node& node = recording.nodes[i];
    auto use = [&](int slot) { last_use_[slot] = std::max(last_use_[slot], i); };
    // An op that nothing depends on uses nothing.
    bool runs = node.checks_on_device;
    // The other ranks need a collective even if this one does not, and XLA keeps only outputs.
    if (node.collective && last_use_[node.first_result] < 0)
      last_use_[node.first_result] = node_count_;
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

}  // namespace torch_tpu::tape
