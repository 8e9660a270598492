#include "graph/tape.h"

#include <c10/util/ScopeExit.h>
#include <c10/util/SmallVector.h>

#include <deque>

#include "base/settings.h"
#include "pjrt/client.h"

namespace torch_tpu::graph {

Tape::Access Tape::Lock(int device) {
  int count = static_cast<int>(pjrt::client().devices().size());
  static auto& tapes = [count]() -> auto& {
    auto* created = new std::deque<Tape>;
    for (int index = 0; index < count; ++index) created->emplace_back(index);
    return *created;
  }();
  TORCH_CHECK(device >= 0 && device < count, "there is no device tpu:", device, "; found ", count);
  return Access(tapes[device]);
}

std::span<const DataRef> Tape::Append(const KernelRef& kernel, std::span<const Operand> operands,
                                      bool recomputes) {
  latest_thread_ = std::this_thread::get_id();
  c10::SmallVector<int, 8> known;
  for (const Operand& operand : operands) {
    if (operand.data->epoch == epoch_) known.push_back(operand.data->slot);
  }
  if (policy_.ShouldCutBefore(recording_, *kernel, {known.data(), known.size()})) Cut();

  int first_operand = static_cast<int>(recording_.operands.size());
  for (auto [data, is_number] : operands) {
    int slot = data->slot;
    if (data->epoch != epoch_) {
      slot = AddSlot(DataRef::reclaim_copy(data));
      if (!is_number) {
        data->epoch = epoch_;
        data->slot = slot;
        policy_.NoteInput(recording_, slot);
      }
    }
    recording_.operands.push_back(slot);
  }

  int first_result = static_cast<int>(recording_.slots.size());
  for (const Kernel::Result& result : kernel->results) {
    auto data = c10::make_intrusive<Data>(device_, result.type);
    data->epoch = epoch_;
    data->slot = static_cast<int>(recording_.slots.size());
    AddSlot(std::move(data));
  }
  recording_.nodes.push_back(
      {kernel, first_operand, static_cast<int>(operands.size()), first_result, recomputes});
  return std::span(recording_.slots).subspan(first_result);
}

int Tape::AddSlot(DataRef data) {
  recording_.slots.push_back(std::move(data));
  return static_cast<int>(recording_.slots.size()) - 1;
}

void Tape::FinishOp() {
  if (settings().mode == Mode::kPerOp) Cut();
  if (settings().mode == Mode::kBlocking) Synchronize();
}

DataRef Tape::Number(const c10::Scalar& number, DType dtype, Overflow overflow) {
  return numbers_.Get(Encode(number, dtype, overflow), dtype);
}

void Tape::Cut() {
  if (recording_.nodes.empty()) return;
  auto start_over = c10::make_scope_exit([&] {
    ++epoch_;
    policy_ = {};
    recording_.nodes.clear();
    recording_.operands.clear();
    recording_.slots.clear();
  });
  executor_.Run(recording_);
}

void Tape::Synchronize() {
  Cut();
  queue().Wait();
  queue().RaisePendingError();
}

}  // namespace torch_tpu::graph
