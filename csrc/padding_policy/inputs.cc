#include "padding_policy/inputs.h"

#include <algorithm>

namespace torch_tpu::padding_policy {
namespace {

// A recording with less text than this compiles about as quickly as a program that only pads.
constexpr size_t kLeastTextBytes = size_t{16} << 10;

bool IsQuickToCompile(const Recording& recording) {
  size_t text_bytes = 0;
  for (const Node& node : recording.nodes) text_bytes += node.kernel->definition.size();
  return text_bytes < kLeastTextBytes;
}

// Returns, by slot, the padding that the ops expect of each input that may need another.
std::map<int, PaddingRef> ExpectedPaddings(const Recording& recording, const Liveness& liveness,
                                           const Dynamisms& dynamisms) {
  std::map<int, PaddingRef> expected;
  for (size_t i = 0; i < recording.nodes.size(); ++i) {
    const Node& node = recording.nodes[i];
    for (size_t k = 0; int slot : recording.OperandsOf(node)) {
      const hlo::Value& argument = node.kernel->body.arguments[k++];
      const Data& data = *recording.slots[slot];
      // A padded array that lasts, such as a weight that was made in a loop over the weights, would
      // otherwise be cropped at every use.
      bool matters = data.padding() ? liveness.Outlasts(slot) : !dynamisms[i]->empty();
      if (!matters || !data.buffer() || argument.rank() == 0) continue;
      PaddingRef& padding = expected[slot];
      if (!padding)
        padding = padding::PaddingOf(dynamisms[i]->LayoutOf(argument), argument.dtype());
    }
  }
  return expected;
}

}  // namespace

InputPadding::InputPadding(Padder& padder, const Recording& recording, const Liveness& liveness,
                           const Dynamisms& dynamisms)
    : ops_{.thread = kNoThread, .ticket = recording.ticket} {
  for (const auto& [slot, padding] : ExpectedPaddings(recording, liveness, dynamisms)) {
    const DataRef& data = recording.slots[slot];
    bool is_as_expected = (padding != nullptr) == (data->padding() != nullptr);
    if (is_as_expected || data->FaultFor(recording.thread)) continue;
    try {
      DataRef copy = padder.RepadFromHost(*data, padding);
      bool may_be_weight = !padding && c10::isFloatingType(data->type().dtype);
      bool is_worth_a_program = may_be_weight || !IsQuickToCompile(recording);
      if (!copy && is_worth_a_program) copy = padder.RepadOnDevice(data, padding, ops_);
      if (copy) copies_[slot] = std::move(copy);
    } catch (const c10::Error&) {  // NOLINT(bugprone-empty-catch): the program pads it instead.
    }
  }
}

void InputPadding::Apply(Recording& recording, bool may_replace) const {
  for (const auto& [slot, copy] : copies_) {
    Data& input = *recording.slots[slot];
    // The input's own program may have failed meanwhile.
    if (!copy->buffer() || input.FaultFor(recording.thread)) continue;
    // A padded copy never replaces its input, which may be a weight of the next recording.
    if (may_replace && !copy->padding()) {
      input.ShareContents(*copy);
      input.on_host.copy = nullptr;
    } else {
      std::ranges::replace(recording.operands, slot, recording.AddSlot(copy));
    }
  }
}

}  // namespace torch_tpu::padding_policy
