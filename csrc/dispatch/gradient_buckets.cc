#include "dispatch/gradient_buckets.h"

#include <torch/csrc/autograd/graph_task.h>

#include <map>

#include "device/capture.h"
#include "device/state.h"
#include "device/tensor.h"
#include "dispatch/record.h"

namespace torch_tpu::dispatch {
namespace {

using device::DeviceState;
using device::StateOf;
// A strong reference would make an array an output of its program.
using WeakData = c10::weak_intrusive_ptr<tape::Data>;

// The writes to one bucket, since anything else last wrote to it.
struct Filling {
  struct Part {
    int64_t length;
    WeakData data;
  };

  // The bucket's array before the first write, if it had one.
  std::optional<WeakData> before;
  WeakData after;
  int64_t latest_offset = 0;
  std::map<int64_t, Part> parts_by_offset;
};

std::atomic<bool> expects_buckets = false;
thread_local std::vector<Filling> fillings;
thread_local bool is_writing_back = false;

Filling* FillingOf(const at::Tensor& tensor) {
  const tape::DataRef& data = StateOf(tensor).data;
  auto found = std::ranges::find_if(
      fillings, [&](const Filling& filling) { return data && filling.after.lock() == data; });
  return found == fillings.end() ? nullptr : &*found;
}

// Returns a tensor with the layout of `like`, whose storage has no room for anything else.
at::Tensor TensorOn(tape::DataRef data, const at::Tensor& like, const tape::Tape& tape) {
  at::Tensor tensor =
      device::NewTensor(like.device().index(), like.scalar_type(), like.sizes(), like.strides());
  StateOf(tensor).data = std::move(data);
  StateOf(tensor).birth = tape.latest();
  return tensor;
}

bool IsDensePart(const at::Tensor& view) {
  return view.numel() > 0 && view.is_non_overlapping_and_dense() && !view.is_complex() &&
         !view.is_neg() && !device::FillsStorage(view);
}

// A bucket is either still empty, or a vector from an earlier step.
bool MayBeNewFilling(const at::Tensor& view, const tape::Tape& tape) {
  const device::Storage& storage = StateOf(view);
  if (!storage.data) return true;
  const Type& type = storage.data->type();
  return type.shape.size() == 1 && type.dtype == view.scalar_type() && !storage.data->is_lost() &&
         !tape.IsRecent(storage.birth);
}

bool Overwrites(const trace::Overload& overload) {
  const std::string& name = overload.schema.name();
  if (name.ends_with("::assign_") || name == "aten::zero_") return true;
  return overload.is_pointwise && overload.schema.arguments()[overload.written[0]].is_out();
}

// Returns the tensor that the call can write in the place of `view`, or an undefined one.
at::Tensor StandInFor(const at::Tensor& view, const trace::Overload& overload) {
  DeviceState::Access state = DeviceState::Lock(view.device().index());
  const tape::Tape& tape = state->recorder().OwnTape();
  const Filling* filling = FillingOf(view);
  if (Overwrites(overload)) {
    return filling || MayBeNewFilling(view, tape) ? TensorOn(nullptr, view, tape) : at::Tensor();
  }
  // With gradients as views of the bucket, DDP copies each one and then divides it in place.
  if (!filling || !overload.is_pointwise || filling->latest_offset != view.storage_offset())
    return {};
  const Filling::Part& latest = filling->parts_by_offset.at(filling->latest_offset);
  tape::DataRef data = latest.data.lock();
  bool is_usable = data && data->As<tape::Data::Recorded>() && latest.length == view.numel() &&
                   data->type().dtype == view.scalar_type();
  return is_usable ? TensorOn(std::move(data), view, tape) : at::Tensor();
}

// The bucket still gets every write, since the script may read it at any time.
void WriteBack(const at::Tensor& view, const at::Tensor& part) {
  Filling filling{.after = WeakData(tape::DataRef())};
  {
    DeviceState::Access state = DeviceState::Lock(view.device().index());
    if (Filling* known = FillingOf(view)) {
      std::swap(filling, *known);
    } else if (StateOf(view).data) {
      filling.before = WeakData(StateOf(view).data);
    }
    std::erase_if(fillings, [](const Filling& other) { return other.after.expired(); });
  }
  is_writing_back = true;
  auto done = c10::make_scope_exit([] { is_writing_back = false; });
  Record("assign_", {view, part});

  DeviceState::Access state = DeviceState::Lock(view.device().index());
  filling.after = WeakData(StateOf(view).data);
  filling.latest_offset = view.storage_offset();
  filling.parts_by_offset.insert_or_assign(
      view.storage_offset(), Filling::Part{view.numel(), WeakData(StateOf(part).data)});
  fillings.push_back(std::move(filling));
}

// Returns the parts in order, or nothing unless they are all on the tape and cover the bucket.
std::vector<at::Tensor> PartsOf(const at::Tensor& bucket, const Filling& filling,
                                const tape::Tape& tape) {
  std::vector<at::Tensor> parts;
  int64_t end = 0;
  for (const auto& [offset, part] : filling.parts_by_offset) {
    tape::DataRef data = part.data.lock();
    if (offset != end || !data || !data->As<tape::Data::Recorded>() ||
        data->type().dtype != bucket.scalar_type()) {
      return {};
    }
    parts.push_back(TensorOn(std::move(data), bucket.narrow(0, offset, part.length), tape));
    end += part.length;
  }
  return end == bucket.numel() ? parts : std::vector<at::Tensor>();
}

}  // namespace

void ExpectGradientBuckets() { expects_buckets = true; }

bool RecordIntoGradientBucket(const trace::Call& call) {
  const trace::Overload& overload = call.overload;
  if (!expects_buckets.load(std::memory_order_relaxed) || overload.written.size() != 1 ||
      is_writing_back || torch::autograd::get_current_graph_task_id() < 0) {
    return false;
  }
  const c10::IValue& written = call.arguments[overload.written[0]];
  if (!written.isTensor() || !IsDensePart(written.toTensor()) || device::Capture::Current())
    return false;
  const at::Tensor& view = written.toTensor();
  // An operand that may overlap the part needs the usual checks.
  for (const trace::Call::Operand& operand : call.operands) {
    if (!operand.written && operand.tensor->is_alias_of(view)) return false;
  }
  at::Tensor part = StandInFor(view, overload);
  if (!part.defined()) return false;

  trace::Stack arguments = call.arguments.vec();
  arguments[overload.written[0]] = part;
  RecordCall(overload, arguments);
  // An out= argument of the wrong size has to be resized itself.
  if (part.sizes() != view.sizes()) return false;
  WriteBack(view, part);
  return true;
}

void JoinGradientBucket(const at::Tensor& bucket) {
  if (fillings.empty() || !device::IsTpu(bucket) || !bucket.has_storage() || bucket.dim() != 1 ||
      !device::FillsStorage(bucket)) {
    return;
  }
  std::vector<at::Tensor> parts;
  {
    DeviceState::Access state = DeviceState::Lock(bucket.device().index());
    const Filling* filling = FillingOf(bucket);
    if (!filling) return;
    parts = PartsOf(bucket, *filling, state->recorder().OwnTape());
    tape::DataRef before = filling->before ? filling->before->lock() : nullptr;
    if (parts.empty() || (filling->before && !before)) return;
    // A fault brings back the value that an update has replaced, which must not be the last
    // write's.
    StateOf(bucket).data = std::move(before);
  }
  Record("join_", {bucket, parts, 0});
}

}  // namespace torch_tpu::dispatch
