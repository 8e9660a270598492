#include "execute/partitioner.h"

#include <algorithm>
#include <numeric>

#include "base/activity.h"
#include "sharding/defaults.h"

namespace torch_tpu::execute {
namespace {

// Every value of a storage is split as the first one was, so that an update in place can take over
// the buffers.
Sharding ShardingFor(const Data& result, const Sharding& computed) {
  const Dims& shape = result.buffer_type().shape;
  if (result.storage_sharding && result.storage_sharding->settled) {
    return result.storage_sharding->settled->FittedTo(shape);
  }
  return computed.is_replicated() ? sharding::DefaultFor(shape) : computed;
}

ShardedKernel BuildSharded(const KernelRef& plain, const std::vector<Sharding>& operands,
                           bool trains) {
  hlo::Function function;
  hlo::Values arguments;
  // A named parameter stays even if it is unused, so the operands keep their positions.
  for (const hlo::Value& argument : plain->body.arguments) {
    arguments.push_back(function.AddParameter({.type = argument.type, .name = "operand"}));
  }
  auto [results, shardings, reshardings, is_changed] =
      sharding::Propagate(plain->body, arguments, operands, trains);
  shardings.resize(plain->results.size());
  if (!is_changed) return {plain, std::move(shardings), std::move(reshardings)};

  hlo::Function::Definition definition = function.Finish(results);
  Kernel kernel{.definition = definition.text,
                .results = plain->results,
                .checks = plain->checks,
                .gate = plain->gate,
                .libraries = plain->libraries,
                .id = Hash().Add(definition.text),
                .op = plain->op,
                .origin = plain->origin,
                .exposure = hlo::ExposureOf(definition.body)};
  return {std::make_shared<Kernel>(std::move(kernel)), std::move(shardings),
          std::move(reshardings)};
}

int64_t GatheredBytes(const ShardedKernel& kernel) {
  int64_t bytes = 0;
  for (const auto& [type, from, to] : kernel.reshardings) {
    bytes += std::max<int64_t>(to.ShardType(type).bytes() - from.ShardType(type).bytes(), 0);
  }
  return bytes;
}

void ReportSharding(const Data& data, const Site* site) {
  const Type& type = data.buffer_type();
  if (!sharding::IsLarge(type.shape)) return;
  std::string split = data.sharding().Spelling(std::ssize(type.shape));
  Journal::Add("tpu::sharding", {.detail = Spelling(type) + " is " + split, .site = site});
}

void ReportResharding(const sharding::Resharding& resharding, const Node& node) {
  std::string detail = resharding.Spelling() + " for `" + node.kernel->origin->op + "`";
  Journal::Add("tpu::resharding", {.detail = detail, .site = node.site});
}

}  // namespace

void Partitioner::Place(const Recording& recording, const Piece& piece, Demand& demand) {
  if (!IsOnMesh() || demand.IsEmpty()) return;
  demand.partition = PartitionOf(recording, piece);
  demand.shardings.resize(piece.results.size());
  for (size_t i = 0; i < piece.results.size(); ++i) {
    if (!demand.results[i]) continue;
    Data& result = *recording.slots[piece.results[i]];
    demand.shardings[i] = ShardingFor(result, demand.partition->results[i]);
    result.SetSharding(demand.shardings[i]);
  }
}

void Partitioner::Settle(const Recording& recording, const Piece& piece, const Demand& demand) {
  for (size_t i = 0; demand.partition && i < piece.results.size(); ++i) {
    const auto& storage = recording.slots[piece.results[i]]->storage_sharding;
    if (demand.results[i] && storage && !storage->settled) storage->settled = demand.shardings[i];
  }
}

std::vector<Piece> Partitioner::FitToChips(const Recording& recording, const Liveness& liveness,
                                           std::vector<Piece> pieces, int64_t chip_bytes) {
  // The weights' gradients take as much again, and a compiler may make float32 copies of both.
  constexpr int kChipBytesPerGathered = 8;
  for (auto next = pieces.begin(); next != pieces.end();) {
    Demand demand = Demand::Of(*next, liveness);
    Place(recording, *next, demand);
    bool fits =
        !demand.partition || demand.partition->gathered_bytes <= chip_bytes / kChipBytesPerGathered;
    if (fits || demand.partition->gathering_nodes < 2) {
      ++next;
      continue;
    }
    int middle = std::midpoint(next->begin, next->end);
    Piece first_half(recording, next->begin, middle);
    *next = Piece(recording, middle, next->end);
    next = pieces.insert(next, std::move(first_half));
  }
  return pieces;
}

bool Partitioner::CanPlace(const Recording& recording, const Piece& piece) {
  return !IsOnMesh() || std::ranges::all_of(piece.inputs, [&](int slot) {
    return recording.slots[slot]->has_sharding();
  });
}

PartitionRef Partitioner::PartitionOf(const Recording& recording, const Piece& piece) {
  Hash key = Hash(piece.key).Add(recording.trains).Add(sharding::LeastLargeElements());
  for (int slot : piece.inputs) key.Add(recording.slots[slot]->sharding().bits());
  if (const PartitionRef* known = partitions_.Find(key)) return *known;

  Partition partition{key};
  for (int slot : piece.inputs) partition.inputs.push_back(recording.slots[slot]->sharding());
  std::span wiring(piece.wiring);
  for (const Node& node : piece.nodes) {
    std::vector<Sharding> operands;
    for (int code : wiring.first(node.operand_count)) {
      operands.push_back(code < 0 ? partition.inputs[~code] : partition.results[code]);
    }
    wiring = wiring.subspan(node.operand_count);
    partition.kernels.push_back(Sharded(node.kernel, operands, recording.trains));
    int64_t gathered_bytes = GatheredBytes(*partition.kernels.back());
    partition.gathered_bytes += gathered_bytes;
    partition.gathering_nodes += gathered_bytes > 0;
    std::ranges::copy(partition.kernels.back()->results, std::back_inserter(partition.results));
  }
  return partitions_[key] = std::make_shared<Partition>(std::move(partition));
}

std::shared_ptr<const ShardedKernel> Partitioner::Sharded(const KernelRef& kernel,
                                                          const std::vector<Sharding>& operands,
                                                          bool trains) {
  Hash key = Hash(kernel->id).Add(kernel->op).Add(trains).Add(sharding::LeastLargeElements());
  for (const Sharding& operand : operands) key.Add(operand.bits());
  if (const auto* known = kernels_.Find(key)) return *known;
  auto sharded = std::make_shared<const ShardedKernel>(BuildSharded(kernel, operands, trains));
  return kernels_.Add(key, std::move(sharded), kernel->definition.size());
}

void ReportShardings(const Recording& recording, const Piece& piece, const Program& program) {
  const PartitionRef& partition = program.provides.partition;
  if (!partition || site_watchers == 0) return;
  // An input is listed at the first line that reads it.
  std::set<int> unseen(piece.inputs.begin(), piece.inputs.end());
  size_t result = 0;
  for (size_t i = 0; i < piece.nodes.size(); ++i) {
    const Node& node = piece.nodes[i];
    for (int slot : recording.OperandsOf(node)) {
      if (unseen.erase(slot) > 0) ReportSharding(*recording.slots[slot], node.site);
    }
    for (const auto& resharding : partition->kernels[i]->reshardings) {
      ReportResharding(resharding, node);
    }
    for (int slot : node.results()) {
      const Data& data = *recording.slots[slot];
      sharding::Resharding settling{data.buffer_type(), partition->results[result],
                                    data.sharding()};
      if (!program.provides.results[result++]) continue;
      ReportSharding(data, node.site);
      if (sharding::IsLarge(settling.type.shape) && settling.MovesElements()) {
        ReportResharding(settling, node);
      }
    }
  }
}

}  // namespace torch_tpu::execute
