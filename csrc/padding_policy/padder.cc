#include "padding_policy/padder.h"

#include <algorithm>

#include "base/metrics.h"
#include "base/settings.h"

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
  for (const auto& [operand, scalar] : variant.sources) {
    operands.push_back(scalar ? recording.AddSlot(scalar) : exact_operands[operand]);
  }
  recording.Replace(node, variant.kernel, operands);
}

Hash IdOf(const PaddingRef& padding) { return padding ? padding->id : Hash(); }

// The host can compute integers that follow from uploads and ranges alone, such as masks.
std::shared_ptr<HostCopy> ComputedOnHost(const Data& data) {
  constexpr int64_t kMostComputedBytes = int64_t{1} << 20;
  if (!data.on_host.value || data.type().bytes() > kMostComputedBytes) return nullptr;
  std::shared_ptr<char[]> bytes(new char[data.type().bytes()]);
  data.on_host.value->Get().Write(data.type(), bytes.get());
  return std::make_shared<HostCopy>(std::move(bytes));
}

// A kernel that returns its one operand.
Kernel Identity(const Type& type) {
  hlo::Function function;
  hlo::Value array = function.AddParameter({type});
  return {.results = {{std::make_shared<Type>(type)}},
          .op = Hash().Add("padding"),
          .origin = std::make_shared<Origin>(Origin{"padding", {type}, {type}}),
          .body = function.Finish({array}).body};
}

}  // namespace

bool Padder::IsNeeded(const Recording& recording) {
  return settings().buckets == Buckets::kPoisoned ||
         std::ranges::any_of(recording.slots,
                             [](const DataRef& data) { return data->padding() != nullptr; });
}

Dynamisms Padder::Choose(const Recording& recording, const Liveness& liveness, const Piece& whole) {
  const Series* series = SeriesOf(recording, liveness, whole);
  if (!series && !IsNeeded(recording)) return {};

  Dynamisms dynamisms(recording.nodes.size(), std::make_shared<Dynamism>());
  for (size_t i = 0; i < dynamisms.size(); ++i) {
    if (series) dynamisms[i] = series->DynamismAt(i);
    if (settings().buckets != Buckets::kPoisoned) continue;
    dynamisms[i] = std::make_shared<Dynamism>(Dynamism::Poisonous(recording.nodes[i].kernel->body));
  }
  return dynamisms;
}

Hash Padder::Pad(Recording& recording, const Dynamisms& dynamisms) {
  for (size_t i = 0; i < dynamisms.size(); ++i)
    PadNode(recording, recording.nodes[i], *dynamisms[i]);

  Hash buckets;
  for (const DataRef& data : recording.slots) {
    if (data->padding()) buckets.Add(data->buffer_type().shape);
  }
  return buckets;
}

const Series* Padder::SeriesOf(const Recording& recording, const Liveness& liveness,
                               const Piece& whole) {
  // Launched one by one, the layers of any model would look like one op with dynamic shapes.
  if (settings().buckets != Buckets::kOn || settings().mode != Mode::kFused) return nullptr;
  Series& series = series_[Series::KeyOf(whole)];
  return series.Add(recording, liveness, whole, comparisons_) ? &series : nullptr;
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
    variant = &variants_.Add(
        key, BuildCroppingVariant(Identity(data->type()), {data->padding()}, {padding}, scalars_),
        /*text_bytes=*/0);
  }
  DataRef copy = Data::New(data->type());
  copy->SetPadding(padding);
  copy->SetTicket(ops.ticket);
  Node& node = ops.nodes.emplace_back();
  Apply(*variant, std::array{ops.AddSlot(data)}, ops, node);
  node.first_result = ops.AddSlot(copy);
  return copy;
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
  for (const PaddingRef& padding : paddings) key.Add(IdOf(padding));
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

}  // namespace torch_tpu::padding_policy
