#include "dispatch/call_key.h"

#include "device/tensor.h"
#include "dispatch/transfer.h"
#include "trace/geometry.h"

namespace torch_tpu::dispatch {
namespace {

using device::DeviceState;
using device::StateOf;
using trace::Call;

// The least common multiple of the sizes of the process groups.
std::atomic<int64_t> parts_by_rank = 1;

// A rank takes one of as many equal parts as its group has members, or fills a part of a flat
// buffer. The answer must be the same on all ranks, so it cannot depend on the offset.
bool MayDependOnRank(const at::Tensor& tensor, const device::Storage& state) {
  int64_t parts = parts_by_rank.load(std::memory_order_relaxed);
  if (parts == 1 || tensor.numel() == 0) return false;
  bool is_flat = !state.data || state.data->type().shape.size() == 1;
  if (is_flat && tensor.dim() == 1) return true;
  auto count = static_cast<int64_t>(tensor.storage().nbytes()) / tensor.element_size();
  return count > tensor.numel() && count % tensor.numel() == 0 &&
         parts % (count / tensor.numel()) == 0;
}

bool HasRuntimeOffset(const at::Tensor& tensor, const tape::Tape& tape, RuntimeOffsets which) {
  const device::Storage& state = StateOf(tensor);
  bool is_meant = state.data && (which == RuntimeOffsets::kAll || !tape.IsRecent(state.birth));
  return (is_meant || MayDependOnRank(tensor, state)) && tensor.numel() > 0 &&
         !device::FillsStorage(tensor);
}

}  // namespace

std::optional<Hash> KeyOf(const Call& call, const tape::Tape& tape, RuntimeOffsets which) {
  Hash key = call.key;
  for (const Call::Operand& operand : call.operands) {
    const at::Tensor& tensor = *operand.tensor;
    device::Storage& state = StateOf(tensor);
    TORCH_CHECK(!state.traced, "a placeholder has outlived the decomposition that it was made for");
    if (!state.data) {
      if (HasRuntimeOffset(tensor, tape, which)) {
        key.Add(trace::View(trace::GeometryOf(tensor), nullptr).Solution());
      } else {
        key.Add(~tensor.storage_offset());
      }
      continue;
    }
    if (state.data->on_host.is_untyped && NeedsRetyping(tensor)) return std::nullopt;
    const Type& stored = state.data->type();
    key.Add(static_cast<uint64_t>(stored.dtype)).Add(stored.shape);
    if (HasRuntimeOffset(tensor, tape, which)) {
      key.Add(-1).Add(trace::View(trace::GeometryOf(tensor), &stored).Solution());
    } else {
      key.Add(tensor.storage_offset());
    }
  }
  return key;
}

void ExpectPartsByRank(int64_t ranks) {
  int64_t parts = parts_by_rank;
  while (!parts_by_rank.compare_exchange_weak(parts, std::lcm(parts, ranks))) {
  }
}

RuntimeOffsets ChooseOffsets(const Call& call, const DeviceState::Access& state, Hash& key) {
  constexpr int kMostConstantOffsets = 4;
  Hash general = KeyOf(call, state->recorder().OwnTape(), RuntimeOffsets::kAll).value_or(key);
  if (general == key) return RuntimeOffsets::kIntoOldStorages;
  int& count = state->offset_counts()[general];
  if (count < kMostConstantOffsets) {
    ++count;
    return RuntimeOffsets::kIntoOldStorages;
  }
  key = general;
  return RuntimeOffsets::kAll;
}

std::vector<trace::OperandState> StatesOf(const Call& call, const tape::Tape& tape,
                                          RuntimeOffsets which) {
  std::vector<trace::OperandState> states;
  for (const Call::Operand& operand : call.operands) {
    const tape::DataRef& data = StateOf(*operand.tensor).data;
    states.push_back({data ? std::optional(data->type()) : std::nullopt,
                      HasRuntimeOffset(*operand.tensor, tape, which)});
  }
  return states;
}

}  // namespace torch_tpu::dispatch
