#include "graph/tape.h"

#include <c10/util/ScopeExit.h>
#include <c10/util/SmallVector.h>

#include <deque>

#include "base/settings.h"
#include "pjrt/client.h"

namespace torch_tpu::graph {

namespace {

uint64_t NewEpoch() {
  static std::atomic<uint64_t> last = 0;
  return ++last;
}

std::deque<Tape>& Tapes() {
  const pjrt::Client& client = pjrt::client();  // Each time, because it throws in a forked child.
  static auto& tapes = [&]() -> auto& {
    if (settings().dump_directory) ++site_watchers;
    auto* created = new std::deque<Tape>;
    for (int index = 0; index < std::ssize(client.devices()); ++index) created->emplace_back(index);
    return *created;
  }();
  return tapes;
}

}  // namespace

Tape::Access::Access(Tape& tape) : tape_(&tape), lock_(tape.mutex_, std::try_to_lock) {
  if (lock_) return;
  // The lock's holder may need the GIL.
  interpreter().without_gil([&] {
    while (!lock_.try_lock_for(kBetweenInterruptChecks)) interpreter().check_interrupt();
  });
}

Tape::Access Tape::Lock(int device) {
  std::deque<Tape>& tapes = Tapes();
  TORCH_CHECK(device >= 0 && device < std::ssize(tapes), "there is no device tpu:", device,
              "; found ", tapes.size());
  return Access(tapes[device]);
}

bool Tape::CloseAll() {
  return std::ranges::all_of(
      Tapes(), [](Tape& tape) { return tape.mutex_.try_lock() && tape.queue().IsIdle(); });
}

Tape::Tape(int device) : device_(device), epoch_(NewEpoch()), executor_(device), numbers_(device) {}

std::span<const DataRef> Tape::Append(const KernelRef& kernel, std::span<const Operand> operands,
                                      bool recomputes) {
  latest_thread_ = std::this_thread::get_id();
  c10::SmallVector<int, 8> known;
  for (const Operand& operand : operands) {
    if (operand.data->epoch == epoch_) known.push_back(operand.data->slot);
  }
  if (policy_.ShouldCutBefore(recording_, *kernel, {known.data(), known.size()}))
    Cut("many ops, or many deleted tensors, have piled up");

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
  recording_.nodes.push_back({kernel, first_operand, static_cast<int>(operands.size()),
                              first_result, recomputes, CurrentSite()});
  return std::span(recording_.slots).subspan(first_result);
}

int Tape::AddSlot(DataRef data) {
  recording_.slots.push_back(std::move(data));
  return static_cast<int>(recording_.slots.size()) - 1;
}

void Tape::FinishOp() {
  if (settings().mode == Mode::kPerOp) Cut("TORCH_TPU_MODE is per_op");
  if (settings().mode == Mode::kBlocking) Synchronize("TORCH_TPU_MODE is blocking");
}

DataRef Tape::Number(const c10::Scalar& number, DType dtype, Overflow overflow) {
  return numbers_.Get(Encode(number, dtype, overflow), dtype);
}

void Tape::Cut(const char* reason) {
  executor_.Resume();
  if (recording_.nodes.empty()) return;
  Span span("tpu::cut", [&] { return Note{reason}; });
  auto start_over = c10::make_scope_exit([&] {
    epoch_ = NewEpoch();
    policy_ = {};
    recording_.nodes.clear();
    recording_.operands.clear();
    recording_.slots.clear();
  });
  if (planner_) return planner_->Run(recording_);
  executor_.Run(recording_);
}

void Tape::Synchronize(const char* reason) {
  Cut(reason);
  queue().Wait();
  queue().RaisePendingError();
}

}  // namespace torch_tpu::graph
