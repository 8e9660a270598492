#include "graph/padder.h"

#include <algorithm>
#include <unordered_map>

#include "base/settings.h"
#include "bucket/rewrite.h"

namespace torch_tpu::graph {
namespace {

using bucket::Motion;

int AddSlot(Recording& recording, DataRef data) {
  recording.slots.push_back(std::move(data));
  return static_cast<int>(recording.slots.size()) - 1;
}

// Padding within a program would put the exact shape in its text, so uploads get theirs on the
// host. The copies last for one recording: the same tensor may be a weight of the next.
class PaddedUploads {
 public:
  PaddedUploads(int device, Recording& recording) : device_(device), recording_(recording) {}

  int SlotFor(int slot, const hlo::Value& argument, const Motion& motion) {
    const Data& data = *recording_.slots[slot];
    if (!data.is_upload || !data.buffer() || argument.rank() == 0) return slot;
    PaddingRef padding = PaddingOf(motion.LayoutOf(argument), argument.dtype());
    if (!padding) return slot;
    auto [copy, is_new] = copies_.try_emplace(slot, slot);
    if (is_new) {
      std::vector<char> host(data.type().bytes());
      data.Download(host.data());
      copy->second = AddSlot(recording_, Upload(device_, data.type(), host.data(), padding));
    }
    return copy->second;
  }

 private:
  int device_;
  Recording& recording_;
  std::unordered_map<int, int> copies_;
};

}  // namespace

bool Padder::IsNeeded(const Recording& recording) {
  return settings().buckets == Buckets::kPoisoned ||
         std::ranges::any_of(recording.slots,
                             [](const DataRef& data) { return data->padding() != nullptr; });
}

std::optional<Hash> Padder::Pad(Recording& recording, const Piece& whole) {
  const Series* series = SeriesOf(recording, whole);
  if (!series && !IsNeeded(recording)) return std::nullopt;

  Hash buckets;
  PaddedUploads uploads(device_, recording);
  std::vector<int> operands;
  std::vector<int> slots;
  std::vector<PaddingRef> paddings;
  for (size_t i = 0; i < recording.nodes.size(); ++i) {
    Node& node = recording.nodes[i];
    const hlo::Region& body = node.kernel->body;
    Motion imposed = settings().buckets == Buckets::kPoisoned ? Motion::Poisonous(body) : Motion();
    const Motion& motion = series ? series->MotionAt(i) : imposed;
    slots.clear();
    paddings.clear();
    for (int slot : recording.OperandsOf(node)) {
      slots.push_back(motion.empty() ? slot
                                     : uploads.SlotFor(slot, body.arguments[slots.size()], motion));
      paddings.push_back(recording.slots[slots.back()]->padding());
    }

    node.first_operand = static_cast<int>(operands.size());
    if (motion.empty() && std::ranges::count(paddings, nullptr) == std::ssize(paddings)) {
      operands.insert(operands.end(), slots.begin(), slots.end());
      continue;
    }
    const Variant& variant = VariantOf(*node.kernel, motion, paddings);
    node.kernel = variant.kernel;
    node.operand_count = static_cast<int>(variant.sources.size());
    for (const auto& [operand, number] : variant.sources) {
      operands.push_back(number ? AddSlot(recording, number) : slots[operand]);
    }
    for (int k = 0; k < node.result_count(); ++k) {
      recording.slots[node.first_result + k]->SetPadding(variant.paddings[k]);
    }
  }
  recording.operands = std::move(operands);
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

const Padder::Variant& Padder::VariantOf(const Kernel& kernel, const Motion& motion,
                                         const std::vector<PaddingRef>& paddings) {
  Hash key = Hash(kernel.id).Add(kernel.op).Add(motion.id());
  for (const PaddingRef& padding : paddings) key.Add(padding ? padding->id : Hash());
  if (const Variant* found = variants_.Find(key)) return *found;
  Variant variant = Build(kernel, motion, paddings);
  return variants_[key] = std::move(variant);
}

Padder::Variant Padder::Build(const Kernel& exact, const Motion& motion,
                              const std::vector<PaddingRef>& paddings) {
  hlo::Function function;
  std::vector<bucket::Padded> arguments;
  for (int i = 0; i < std::ssize(paddings); ++i) {
    const Type& type = exact.body.arguments[i].type;
    bucket::Layout layout = paddings[i] ? paddings[i]->layout : bucket::Exact(type.shape);
    arguments.push_back(
        {function.AddParameter({{bucket::Bounds(layout), type.dtype}, i}), layout, i});
  }
  std::vector<bucket::Padded> results = bucket::Rewrite(exact.body, motion, arguments);
  hlo::Values returned;
  for (size_t i = 0; i < results.size(); ++i) {
    // The pairs of the checks are read as they are.
    returned.push_back(
        (i < exact.results.size() ? results[i] : bucket::Cropped(results[i], 0)).value);
  }
  hlo::Function::Definition definition = function.Finish(returned);

  Variant variant;
  for (const hlo::Parameter& parameter : definition.parameters) {
    DataRef number =
        parameter.given ? numbers_.Get(*parameter.given, parameter.type.dtype) : DataRef();
    variant.sources.push_back({number ? -1 : parameter.source, number});
  }
  // The bounds of its checks are the host's business, and so they stay out of its id.
  Kernel kernel{.definition = definition.text,
                .checks = exact.checks,
                .libraries = exact.libraries,
                .id = Hash().Add(definition.text).Add(exact.checks.size()),
                .op = exact.op};
  for (size_t i = 0; i < exact.results.size(); ++i) {
    const Type& type = returned[i].type;
    int replaced = exact.results[i].overwrites;
    if (replaced < 0 && bucket::Moves(results[i].layout)) replaced = results[i].extends;
    auto source = std::ranges::find(variant.sources, replaced, &Variant::Source::operand);
    bool fits =
        replaced >= 0 && source != variant.sources.end() && arguments[replaced].value.type == type;
    kernel.results.push_back({std::make_shared<Type>(type),
                              fits ? static_cast<int>(source - variant.sources.begin()) : -1});
    kernel.id.Add(kernel.results.back().overwrites);
    variant.paddings.push_back(PaddingOf(results[i].layout, type.dtype));
  }
  variant.kernel = std::make_shared<Kernel>(std::move(kernel));
  return variant;
}

}  // namespace torch_tpu::graph
