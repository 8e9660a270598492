#include "tape/tape.h"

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

Tape::Tape(int device) : device_(device), epoch_(NewEpoch()), executor_(device), scalars_(device) {}

std::span<const DataRef> Tape::Append(const Op& op) {
  const KernelRef& kernel = op.kernel;
  c10::SmallVector<HostValueRef, 8> host_values;
  if (!kernel->derivations.empty()) {
    for (const Operand& operand : op.operands) host_values.push_back(operand.data->host_value);
  }
  bool checks_on_device = CheckOnHost(kernel, host_values);
  executor_.Poll();
  CutIfDue(op);
  latest_thread_ = CurrentThread();

  int first_operand = static_cast<int>(recording_.operands.size());
  for (auto [data, is_scalar] : op.operands) {
    recording_.operands.push_back(is_scalar ? recording_.AddSlot(DataRef::reclaim_copy(data))
                                            : SlotOf(*data));
  }
  c10::SmallVector<int, 4> previous(kernel->results.size(), -1);
  for (size_t i = 0; i < op.previous.size(); ++i) {
    if (op.previous[i]) previous[i] = SlotOf(*op.previous[i]);
  }

  int first_result = static_cast<int>(recording_.slots.size());
  for (size_t i = 0; i < kernel->results.size(); ++i) {
    auto data = c10::make_intrusive<Data>(device_, kernel->results[i].type);
    if (!kernel->derivations.empty())
      data->host_value = HostValue::OfResult(kernel, i, host_values);
    data->epoch = epoch_;
    data->slot = static_cast<int>(recording_.slots.size());
    recording_.AddSlot(std::move(data), previous[i]);
  }
  recording_.nodes.push_back({kernel, first_operand, static_cast<int>(op.operands.size()),
                              first_result, latest_thread_, op.phase, checks_on_device,
                              CurrentSite()});
  recording_.checks_on_device |= checks_on_device;
  return std::span(recording_.slots).subspan(first_result);
}

bool Tape::CheckOnHost(const KernelRef& kernel, std::span<const HostValueRef> operands) {
  if (kernel->derivations.empty()) return !kernel->checks.empty();
  bool is_any_left = false;
  for (size_t i = 0; i < kernel->checks.size(); ++i) {
    HostValueRef verdict = HostValue::OfResult(kernel, kernel->results.size() + i, operands);
    is_any_left |= !verdict;
    if (!verdict || passed_.Find(verdict->id())) continue;
    const hlo::IntArray& pair = verdict->Get();
    if (!pair[0]) kernel->checks[i].Throw(pair[1]);
    passed_[verdict->id()] = true;
  }
  return is_any_left;
}

void Tape::CutIfDue(const Op& op) {
  // Within a program, a failed check stops every later update of the tensors that it has reached.
  if (recording_.checks_on_device && latest_thread_ != CurrentThread()) {
    return Cut("another thread's ops have checks to make");
  }
  c10::SmallVector<int, 8> known;
  for (const Operand& operand : op.operands) {
    if (operand.data->epoch == epoch_) known.push_back(operand.data->slot);
  }
  if (policy_.ShouldCutBefore(recording_, *op.kernel, {known.data(), known.size()})) {
    Cut("many ops, or many deleted tensors, have piled up", Discarded::kRunIfAlone);
  }
}

int Tape::SlotOf(Data& data) {
  if (data.epoch != epoch_) {
    data.epoch = epoch_;
    data.slot = recording_.AddSlot(DataRef::reclaim_copy(&data));
    policy_.NoteInput(recording_, data.slot);
  }
  return data.slot;
}

void Tape::FinishOp() {
  if (settings().mode == Mode::kPerOp) Cut("TORCH_TPU_MODE is per_op");
  if (settings().mode == Mode::kBlocking) Synchronize("TORCH_TPU_MODE is blocking");
}

DataRef Tape::Number(const c10::Scalar& number, DType dtype, Overflow overflow) {
  return scalars_.Get(Encode(number, dtype, overflow), dtype);
}

void Tape::Cut(const char* reason, Discarded discarded) {
  if (recording_.nodes.empty()) return executor_.Poll();
  Span span("tpu::cut", [&] { return Note{reason}; });
  executor_.Finish();
  epoch_ = NewEpoch();
  policy_ = {};
  Recording recording = std::exchange(recording_, {});
  recording_.nodes.reserve(recording.nodes.size());
  recording_.operands.reserve(recording.operands.size());
  recording_.slots.reserve(recording.slots.size());
  recording_.previous.reserve(recording.slots.size());
  if (planner_) return planner_->Run(recording);
  executor_.Run(std::move(recording), discarded);
}

void Tape::Launch(const char* reason, Discarded discarded) {
  Cut(reason, discarded);
  executor_.Finish();
}

void Tape::Settle(const char* reason, Discarded discarded) {
  Launch(reason, discarded);
  queue().Wait();
}

void Tape::Synchronize(const char* reason, Discarded discarded) {
  Settle(reason, discarded);
  executor_.faults().RaiseAny();
}

void Tape::EndPhase(const char* reason) {
  Cut(reason);
  if (executor_.awaits_outcome() || executor_.faults().StopperOf(CurrentThread())) Settle(reason);
  executor_.faults().RaiseIfTrainingStops();
}

bool Tape::Query(const char* reason) {
  Cut(reason);
  return !executor_.has_pending() && queue().IsIdle();
}

}  // namespace torch_tpu::graph
