#include "padding_policy/inputs.h"

#include <algorithm>
#include <set>

namespace torch_tpu::padding_policy {
namespace {

// A recording with less text than this compiles about as quickly as a program that only pads.
constexpr size_t kLeastTextBytes = size_t{16} << 10;

bool IsQuickToCompile(const Recording& recording) {
  size_t text_bytes = 0;
  for (const Node& node : recording.nodes) text_bytes += node.kernel->definition.size();
  return text_bytes < kLeastTextBytes;
}

// Whether an array of floats, such as a key-value cache, is about to enter a larger bucket.
bool Outgrows(const Data& data, const padding::Layout& layout) {
  return c10::isFloatingType(data.type().dtype) &&
         Product(padding::Bounds(layout)) > Product(data.buffer_type().shape);
}

// Returns, by slot, the padding that the ops expect of each input that has another.
std::map<int, PaddingRef> ExpectedPaddings(const Recording& recording, const Liveness& liveness,
                                           const Choice& choice) {
  std::map<int, PaddingRef> expected;
  std::set<int> padded_as_expected;
  for (size_t i = 0; i < recording.nodes.size(); ++i) {
    const Node& node = recording.nodes[i];
    const padding::Dynamism& dynamism = *choice.dynamisms[i];
    for (size_t k = 0; int slot : recording.OperandsOf(node)) {
      const hlo::Value& argument = node.kernel->body.arguments[k++];
      const Data& data = *recording.slots[slot];
      if (!data.buffer() || argument.rank() == 0 || (!data.padding() && dynamism.empty())) continue;
      if (padded_as_expected.contains(slot) || (expected.contains(slot) && expected[slot]))
        continue;

      padding::Layout layout = dynamism.LayoutOf(argument, choice.BucketsAt(i));
      if (!padding::IsDynamic(layout)) {
        // A padded array that lasts, such as a weight that was made in a loop over the weights,
        // would otherwise be cropped at every use.
        if (data.padding() && liveness.Outlasts(slot)) expected[slot] = nullptr;
        continue;
      }
      if (data.padding()) layout = Rebucketed(data.padding()->layout, choice.BucketsAt(i));
      if (!data.padding() || Outgrows(data, layout)) {
        expected[slot] = padding::PaddingOf(layout, argument.dtype());
      } else {
        expected.erase(slot);
        padded_as_expected.insert(slot);
      }
    }
  }
  return expected;
}

}  // namespace

InputPadding::InputPadding(Padder& padder, const Recording& recording, const Liveness& liveness,
                           const Choice& choice)
    : ops_{.thread = kNoThread, .ticket = recording.ticket} {
  for (const auto& [slot, padding] : ExpectedPaddings(recording, liveness, choice)) {
    const DataRef& data = recording.slots[slot];
    if (data->FaultFor(recording.thread)) continue;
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
