#include "padding_policy/padder.h"

#include <algorithm>
#include <deque>
#include <map>

#include "base/metrics.h"
#include "base/settings.h"

namespace torch_tpu::graph {
namespace {

using padding::Dynamism;

// Fetching more than this from a program, at every step, could cost more than compiling once.
constexpr int64_t kMostFetchedBytes = int64_t{1} << 20;

std::vector<PaddingRef> PaddingsOf(const Recording& recording, const auto& slots) {
  std::vector<PaddingRef> paddings;
  for (int slot : slots) paddings.push_back(recording.slots[slot]->padding());
  return paddings;
}

// Makes `node` a call of the variant, whose exact kernel has these operands.
void Apply(const Variant& variant, std::span<const int> exact_operands, Recording& recording,
           Node& node) {
  std::vector<int> operands;
  operands.reserve(variant.sources.size());
  for (const auto& [operand, number] : variant.sources) {
    operands.push_back(number ? recording.AddSlot(number) : exact_operands[operand]);
  }
  recording.Replace(node, variant.kernel, operands);
}

// By slot, the padding that their readers expect of the inputs that the host might pad or crop.
std::map<int, PaddingRef> ExpectedPaddings(const Recording& recording,
                                           const std::vector<const Dynamism*>& dynamisms) {
  std::map<int, PaddingRef> expected;
  for (size_t i = 0; i < recording.nodes.size(); ++i) {
    const Node& node = recording.nodes[i];
    for (size_t k = 0; int slot : recording.OperandsOf(node)) {
      const hlo::Value& argument = node.kernel->body.arguments[k++];
      const DataRef& data = recording.slots[slot];
      bool is_cheap = data->is_upload || data->type().bytes() <= kMostFetchedBytes;
      bool outlasts = IsLive(data);
      bool matters = data->padding() ? outlasts : is_cheap && !dynamisms[i]->empty();
      if (!matters || !data->buffer() || argument.rank() == 0) continue;
      PaddingRef& padding = expected[slot];
      if (!padding) padding = PaddingOf(dynamisms[i]->LayoutOf(argument), argument.dtype());
    }
  }
  return expected;
}

// Changes paddings on the host, where that takes no program for the exact shape.
void PrepareInputs(Recording& recording, const std::vector<const Dynamism*>& dynamisms) {
  for (const auto& [slot, padding] : ExpectedPaddings(recording, dynamisms)) {
    Data& data = *recording.slots[slot];
    try {
      if (padding && !data.padding()) {
        // Only a copy, because the same tensor may be a weight of the next recording.
        std::ranges::replace(recording.operands, slot, recording.AddSlot(data.Reuploaded(padding)));
      } else if (!padding && data.padding()) {
        // Such as a weight that was made in a loop over weights. It would be cropped at every use.
        data.ShareContents(*data.Reuploaded(nullptr));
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

  const Dynamism still;
  std::deque<Dynamism> imposed;
  std::vector<const Dynamism*> dynamisms(recording.nodes.size(), &still);
  for (size_t i = 0; i < dynamisms.size(); ++i) {
    if (series) dynamisms[i] = &series->DynamismAt(i);
    if (settings().buckets != Buckets::kPoisoned) continue;
    dynamisms[i] = &imposed.emplace_back(Dynamism::Poisonous(recording.nodes[i].kernel->body));
  }
  PrepareInputs(recording, dynamisms);

  for (size_t i = 0; i < dynamisms.size(); ++i)
    PadNode(recording, recording.nodes[i], *dynamisms[i]);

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

void Padder::Unpad(Recording& recording, Node& node, const Node& exact) {
  std::span<const int> slots = recording.OperandsOf(exact);
  Apply(BuildCroppingVariant(*exact.kernel, PaddingsOf(recording, slots),
                             PaddingsOf(recording, exact.results()), scalars_),
        slots, recording, node);
}

void Padder::PadNode(Recording& recording, Node& node, const Dynamism& dynamism) {
  std::span<const int> slots = recording.OperandsOf(node);
  auto is_padded = [&](int slot) { return recording.slots[slot]->padding() != nullptr; };
  if (dynamism.empty() && std::ranges::none_of(slots, is_padded)) return;

  const Variant& variant = VariantOf(*node.kernel, dynamism, PaddingsOf(recording, slots));
  Apply(variant, slots, recording, node);
  for (int i = 0; i < node.result_count(); ++i) {
    recording.slots[node.first_result + i]->SetPadding(variant.result_paddings[i]);
  }
}

const Variant& Padder::VariantOf(const Kernel& kernel, const Dynamism& dynamism,
                                 const std::vector<PaddingRef>& paddings) {
  Hash key = Hash(kernel.id).Add(kernel.op).Add(dynamism.id());
  for (const PaddingRef& padding : paddings) key.Add(padding ? padding->id : Hash());
  if (const Variant* found = variants_.Find(key)) return *found;
  Variant variant;
  try {
    variant = BuildVariant(kernel, dynamism, paddings, scalars_);
  } catch (const RewriteError& error) {
    ReportPaddingFailure(error.what());
    variant = BuildCroppingVariant(kernel, paddings, {}, scalars_);
  }
  return variants_.Add(key, std::move(variant), kernel.definition.size());
}

void ReportPaddingFailure(const std::string& cause) {
  ++metrics().padding_failures;
  TORCH_WARN_ONCE("torch_tpu: an op could not be padded, and so compiles for each shape: ", cause);
}

}  // namespace torch_tpu::graph
