#include "padding_policy/padder.h"

#include <algorithm>
#include <unordered_set>

#include "base/metrics.h"
#include "base/settings.h"
#include "padding_policy/series_keys.h"
#include "sharding/defaults.h"

namespace torch_tpu::padding_policy {
namespace {

using padding::Dynamism;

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
  for (const auto& [operand, constant] : variant.sources) {
    operands.push_back(constant ? recording.AddSlot(constant) : exact_operands[operand]);
  }
  recording.Replace(node, variant.kernel, operands);
}

Hash IdOf(const PaddingRef& padding) { return padding ? padding->id : Hash(); }

void AddBuckets(const padding::Layout& layout, const padding::BucketOf& bucket_of, Hash& key) {
  for (const padding::Axis& axis : layout) {
    for (const padding::Axis::Factor& factor : axis.factors()) {
      if (factor.is_dynamic) key.Add(bucket_of(factor.size));
    }
  }
}

// The size of a merged dimension, such as an image's pixels, does not show how much padding it has.
std::vector<padding::ExtentsRef> ExtentsOfInputs(const Recording& recording) {
  std::vector<padding::ExtentsRef> extents;
  std::unordered_set<Hash, Hash::Bucket> seen;
  for (const DataRef& data : recording.slots) {
    if (data->padding() && seen.insert(data->padding()->id).second)
      extents.push_back(std::make_shared<padding::Extents>(data->padding()->layout));
  }
  return extents;
}

// The host can compute integers that follow from uploads and ranges alone, such as masks.
std::shared_ptr<HostCopy> ComputedOnHost(const Data& data) {
  constexpr int64_t kMostComputedBytes = int64_t{1} << 20;
  if (!data.on_host.value || data.type().bytes() > kMostComputedBytes) return nullptr;
  std::shared_ptr<char[]> bytes(new char[data.type().bytes()]);
  data.on_host.value->Get().Write(data.type(), bytes.get());
  return std::make_shared<HostCopy>(std::move(bytes));
}

// Launched one by one, the layers of any model would look like one op with dynamic shapes.
bool Learns() { return settings().buckets == Buckets::kOn && settings().mode == Mode::kFused; }

// Every optimizer makes its state by the same ops, which must not be taken for changing shapes.
bool MakesOptimizerState(const Recording& recording, const Piece& piece) {
  auto is_scalar = [&](int slot) { return recording.slots[slot]->on_host.scalar.has_value(); };
  return piece.nodes[0].phase == Phase::kOptimizer && std::ranges::all_of(piece.inputs, is_scalar);
}

}  // namespace

bool Padder::IsNeeded(const Recording& recording) {
  return settings().buckets == Buckets::kPoisoned ||
         std::ranges::any_of(recording.slots,
                             [](const DataRef& data) { return data->padding() != nullptr; });
}

Choice Padder::Choose(const Recording& recording, const Liveness& liveness,
                      const std::vector<Piece>& pieces) {
  Choice choice{.dynamisms = Learn(recording, liveness, pieces)};
  if (choice.empty() && !IsNeeded(recording)) return choice;

  choice.dynamisms.resize(recording.nodes.size(), std::make_shared<Dynamism>());
  std::set<int64_t> sizes;
  for (size_t i = 0; i < recording.nodes.size(); ++i) {
    const Kernel& kernel = *recording.nodes[i].kernel;
    if (settings().buckets == Buckets::kPoisoned)
      choice.dynamisms[i] = std::make_shared<Dynamism>(Dynamism::Poisonous(kernel.body));
    choice.extents.push_back(ExtentsOf(kernel, *choice.dynamisms[i]));
    sizes.insert(choice.extents[i]->sizes.begin(), choice.extents[i]->sizes.end());
  }
  std::vector<padding::ExtentsRef> extents = choice.extents;
  std::ranges::move(ExtentsOfInputs(recording), std::back_inserter(extents));
  choice.table = padding::BucketTable(extents);
  shared_by_series_.padded_sizes = std::move(sizes);
  return choice;
}

const padding::ExtentsRef& Padder::ExtentsOf(const Kernel& kernel, const Dynamism& dynamism) {
  padding::ExtentsRef& extents = extents_[Hash(kernel.id).Add(dynamism.id())];
  if (!extents) extents = std::make_shared<padding::Extents>(kernel.body, dynamism);
  return extents;
}

bool Padder::StaysExact(const Recording& recording, const std::vector<Piece>& pieces) {
  if (IsNeeded(recording)) return false;
  if (!Learns()) return true;
  SeriesKeys keys(recording, pieces);
  return std::ranges::all_of(pieces, [&](const Piece& piece) {
    // Such a piece may learn from other series at once.
    if (IsSizedByValues(recording, piece)) return false;
    Hash key = keys.Of(piece);
    const Series* series = series_.Find(key);
    return series ? series->StaysExact(piece) : Series(key, piece).StaysExact(piece);
  });
}

Hash Padder::Pad(Recording& recording, const Choice& choice) {
  for (size_t i = 0; i < recording.nodes.size(); ++i) PadNode(recording, choice, i);

  Hash buckets;
  for (const DataRef& data : recording.slots) {
    if (data->padding()) buckets.Add(data->buffer_type().shape);
  }
  return buckets;
}

Dynamisms Padder::Learn(const Recording& recording, const Liveness& liveness,
                        const std::vector<Piece>& pieces) {
  if (!Learns()) return {};
  SeriesKeys keys(recording, pieces);
  std::unordered_set<Hash, Hash::Bucket> added;
  bool pads = false;
  for (const Piece& piece : pieces) {
    if (MakesOptimizerState(recording, piece) || !added.insert(piece.key).second) continue;
    Hash key = keys.Of(piece);
    Series& series = series_[key];
    if (series.is_empty()) series = Series(key, piece);
    pads |= series.Add(recording, liveness, piece, shared_by_series_);
  }
  if (!pads) return {};

  // The first rounds of a loop are padded by what the later ones have shown, too.
  Dynamisms dynamisms;
  dynamisms.reserve(recording.nodes.size());
  for (const Piece& piece : pieces) {
    Series* series = MakesOptimizerState(recording, piece) ? nullptr : series_.Find(keys.Of(piece));
    if (series) series->Save(piece);
    for (size_t i = 0; i < piece.nodes.size(); ++i)
      dynamisms.push_back(series ? series->DynamismAt(i) : std::make_shared<Dynamism>());
  }
  return dynamisms;
}

void Padder::Unpad(Recording& recording, Node& node, const Node& exact) {
  std::span<const int> slots = recording.OperandsOf(exact);
  Apply(BuildCroppingVariant(*exact.kernel, PaddingsOf(recording, slots),
                             PaddingsOf(recording, exact.results()), scalars_),
        slots, recording, node);
}

DataRef Padder::RepadFromHost(Data& data, const PaddingRef& padding) {
  std::shared_ptr<HostCopy>& copy = data.on_host.copy;
  if (!copy || !copy->bytes) copy = ComputedOnHost(data);
  if (!copy) return {};
  bool is_at_hand =
      copy->padded && !copy->padded->is_lost() && IdOf(copy->padded->padding()) == IdOf(padding);
  if (!is_at_hand) copy->padded = upload_(data.type(), copy->bytes.get(), padding);
  return copy->padded;
}

DataRef Padder::RepadOnDevice(const DataRef& data, const PaddingRef& padding, Recording& ops) {
  Hash key = Hash().Add(Spelling(data->type())).Add(IdOf(data->padding())).Add(IdOf(padding));
  const Variant* variant = variants_.Find(key);
  if (!variant) {
    variant =
        &variants_.Add(key, BuildRepaddingVariant(data->type(), data->padding(), padding, scalars_),
                       /*text_bytes=*/0);
  }
  DataRef copy = Data::New(data->type());
  copy->SetPadding(padding);
  copy->SetTicket(ops.ticket);
  // A padded copy is split alike throughout its bucket, whatever divides its exact size.
  copy->storage_sharding =
      padding && IsOnMesh()
          ? std::make_shared<StorageSharding>(data->type().shape,
                                              sharding::DefaultFor(padding->buffer_type.shape))
          : data->storage_sharding;
  Node& node = ops.nodes.emplace_back();
  Apply(*variant, std::array{ops.AddSlot(data)}, ops, node);
  node.first_result = ops.AddSlot(copy);
  return copy;
}

void Padder::PadNode(Recording& recording, const Choice& choice, size_t index) {
  Node& node = recording.nodes[index];
  std::span<const int> slots = recording.OperandsOf(node);
  auto is_padded = [&](int slot) { return recording.slots[slot]->padding() != nullptr; };
  if (choice.dynamisms[index]->empty() && std::ranges::none_of(slots, is_padded)) return;

  const Variant& variant = VariantOf(*node.kernel, choice, index, PaddingsOf(recording, slots));
  Apply(variant, slots, recording, node);
  for (int i = 0; i < node.result_count(); ++i) {
    recording.slots[node.first_result + i]->SetPadding(variant.result_paddings[i]);
  }
}

const Variant& Padder::VariantOf(const Kernel& kernel, const Choice& choice, size_t index,
                                 const std::vector<PaddingRef>& paddings) {
  const Dynamism& dynamism = *choice.dynamisms[index];
  padding::BucketOf bucket_of = choice.BucketsAt(index);
  Hash key = Hash(kernel.id).Add(kernel.op).Add(dynamism.id());
  for (int64_t size : choice.extents[index]->sizes) key.Add(bucket_of(size));
  for (const PaddingRef& padding : paddings) {
    key.Add(IdOf(padding));
    if (padding) AddBuckets(padding->layout, bucket_of, key);
  }
  if (const Variant* found = variants_.Find(key)) return *found;
  Variant variant;
  try {
    variant = BuildVariant(kernel, dynamism, bucket_of, paddings, scalars_, upload_);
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

}  // namespace torch_tpu::padding_policy
