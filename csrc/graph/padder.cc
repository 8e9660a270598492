#include "graph/padder.h"

#include <algorithm>
#include <deque>
#include <map>

#include "base/settings.h"

namespace torch_tpu::graph {
namespace {

using bucket::Motion;

// Fetching more than this from a program, at every step, could cost more than compiling once.
constexpr int64_t kMostFetchedBytes = int64_t{1} << 20;

int AddSlot(Recording& recording, DataRef data) {
  recording.slots.push_back(std::move(data));
  return static_cast<int>(recording.slots.size()) - 1;
}

// By slot, the padding that their readers expect of the inputs that the host might pad or crop.
std::map<int, PaddingRef> ExpectedPaddings(const Recording& recording,
                                           const std::vector<const Motion*>& motions) {
  std::map<int, PaddingRef> expected;
  for (size_t i = 0; i < recording.nodes.size(); ++i) {
    const Node& node = recording.nodes[i];
    for (size_t k = 0; int slot : recording.OperandsOf(node)) {
      const hlo::Value& argument = node.kernel->body.arguments[k++];
      const DataRef& data = recording.slots[slot];
      bool is_cheap = data->is_upload || data->type().bytes() <= kMostFetchedBytes;
      bool outlasts = data.use_count() > 1;
      bool matters = data->padding() ? outlasts : is_cheap && !motions[i]->empty();
      if (!matters || !data->buffer() || argument.rank() == 0) continue;
      PaddingRef& padding = expected[slot];
      if (!padding) padding = PaddingOf(motions[i]->LayoutOf(argument), argument.dtype());
    }
  }
  return expected;
}

// Changes paddings on the host, where that takes no program for the exact shape.
void PrepareInputs(Recording& recording, const std::vector<const Motion*>& motions) {
  for (const auto& [slot, padding] : ExpectedPaddings(recording, motions)) {
    Data& data = *recording.slots[slot];
    try {
      if (padding && !data.padding()) {
        // Only a copy, because the same tensor may be a weight of the next recording.
        std::ranges::replace(recording.operands, slot,
                             AddSlot(recording, data.Reuploaded(padding)));
      } else if (!padding && data.padding()) {
        // Such as a weight that was made in a loop over weights. It would be cropped at every use.
        data.SwapContents(*data.Reuploaded(nullptr));
      }
    } catch (const c10::Error&) {  // NOLINT(bugprone-empty-catch): the program does it.
    }
  }
}

}  // namespace

bool Padder::IsNeeded(const Recording& recording) {
  return settings().buckets == Buckets::kPoisoned ||
         std::ranges::any_of(recording.slots,
                             [](const DataRef& data) { return data->padding() != nullptr; });
}

std::optional<Hash> Padder::Pad(Recording& recording, const Piece& whole) {
  const Series* series = SeriesOf(recording, whole);
  if (!series && !IsNeeded(recording)) return std::nullopt;

  const Motion still;
  std::deque<Motion> imposed;
  std::vector<const Motion*> motions(recording.nodes.size(), &still);
  for (size_t i = 0; i < motions.size(); ++i) {
    if (series) motions[i] = &series->MotionAt(i);
    if (settings().buckets != Buckets::kPoisoned) continue;
    motions[i] = &imposed.emplace_back(Motion::Poisonous(recording.nodes[i].kernel->body));
  }
  PrepareInputs(recording, motions);

  std::vector<int> operands;
  for (size_t i = 0; i < motions.size(); ++i)
    PadNode(recording, recording.nodes[i], *motions[i], operands);
  recording.operands = std::move(operands);

  Hash buckets;
  for (const DataRef& data : recording.slots) {
    if (data->padding()) buckets.Add(data->buffer_type().shape);
  }
  return buckets;
}

const Series* Padder::SeriesOf(const Recording& recording, const Piece& whole) {
  // Launched one by one, the layers of any model would look like one op whose shapes move.
  if (settings().buckets != Buckets::kOn || settings().mode != Mode::kFused) return nullptr;
  Series& series = series_[Series::KeyOf(whole)];
  return series.Add(recording, whole, comparisons_) ? &series : nullptr;
}

void Padder::PadNode(Recording& recording, Node& node, const Motion& motion,
                     std::vector<int>& operands) {
  std::span<const int> slots = recording.OperandsOf(node);
  node.first_operand = static_cast<int>(operands.size());
  auto padding_of = [&](int slot) -> const PaddingRef& { return recording.slots[slot]->padding(); };
  if (motion.empty() && std::ranges::count(slots, nullptr, padding_of) == std::ssize(slots)) {
    operands.insert(operands.end(), slots.begin(), slots.end());
    return;
  }

  std::vector<PaddingRef> paddings;
  std::ranges::transform(slots, std::back_inserter(paddings), padding_of);
  const Variant& variant = VariantOf(*node.kernel, motion, paddings);
  node.kernel = variant.kernel;
  node.operand_count = static_cast<int>(variant.sources.size());
  for (const auto& [operand, number] : variant.sources) {
    operands.push_back(number ? AddSlot(recording, number) : slots[operand]);
  }
  for (int i = 0; i < node.result_count(); ++i) {
    recording.slots[node.first_result + i]->SetPadding(variant.result_paddings[i]);
  }
}

const Variant& Padder::VariantOf(const Kernel& kernel, const Motion& motion,
                                 const std::vector<PaddingRef>& paddings) {
  Hash key = Hash(kernel.id).Add(kernel.op).Add(motion.id());
  for (const PaddingRef& padding : paddings) key.Add(padding ? padding->id : Hash());
  if (const Variant* found = variants_.Find(key)) return *found;
  return variants_.Add(key, BuildVariant(kernel, motion, paddings, numbers_),
                       kernel.definition.size());
}

}  // namespace torch_tpu::graph
