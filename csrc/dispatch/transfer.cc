#include "dispatch/transfer.h"

#include <c10/core/CPUAllocator.h>

#include "device/capture.h"
#include "device/pinned.h"
#include "device/state.h"
#include "dispatch/record.h"
#include "hlo/syntax.h"
#include "sharding/defaults.h"
#include "trace/geometry.h"
#include "trace/trace.h"

namespace torch_tpu::dispatch {
namespace {

using device::DeviceState;
using device::StateOf;
using tape::DataRef;

// Downloading this much more than a view needs is cheaper than running a program to slice it out.
constexpr size_t kSpareDownloadBytes = size_t{64} << 10;

c10::Storage HostStorage(size_t bytes) {
  return {c10::Storage::use_byte_size_t(), static_cast<int64_t>(bytes), c10::GetCPUAllocator()};
}

DataRef DataOf(const at::Tensor& tensor) {
  DeviceState::Access state = DeviceState::Lock(tensor.device().index());
  return StateOf(tensor).data;
}

void SetData(const at::Tensor& tensor, DataRef data) {
  DeviceState::Access state = DeviceState::Lock(tensor.device().index());
  device::Storage& storage = StateOf(tensor);
  storage.birth = {};
  storage.Write(std::move(data));
}

// An upload into a tensor, as by `load_state_dict`, keeps that tensor's sharding.
Sharding SettleSharding(const at::Tensor& tensor, const Dims& shape) {
  if (!IsOnMesh()) return {};
  DeviceState::Access state = DeviceState::Lock(tensor.device().index());
  std::optional<Sharding>& settled = StateOf(tensor).SetShape(shape)->settled;
  if (!settled) settled = sharding::DefaultFor(shape);
  return settled->FittedTo(shape);
}

// Covers the time that the host spends on reading a tensor.
Span ReadSpan(const at::Tensor& tensor) {
  TORCH_CHECK(!trace::Trace::Current(), "it reads a value on the host");
  device::Capture::Forbid(
      "Reading a tensor on the host, as .item(), printing, a boolean mask or a CPU fallback does,");
  return {
      "tpu::read", [&] {
        return Note{
            Spelling({tensor.sizes().vec(), tensor.scalar_type()}),
            "the host waits for the device here, so read less often, or several values at once"};
      }};
}

// Returns the source's data if that is exactly the bytes that `self` is to get, and otherwise null.
DataRef DataFor(const at::Tensor& self, const at::Tensor& source) {
  if (!device::FillsStorage(source) || !HaveSameBytes(self, source)) return {};
  DataRef data = DataOf(source);
  return data && std::cmp_equal(data->type().bytes(), self.nbytes()) ? data : DataRef();
}

// Whether a program can give the source's elements the dtype and the order that they have in
// `self`.
bool CanArrangeOnDevice(const at::Tensor& self, const at::Tensor& source) {
  // A TPU's float64 has too few bits for every int64.
  bool widens =
      self.dtype() != source.dtype() && c10::toRealValueType(self.scalar_type()) == DType::Double;
  return self.is_non_overlapping_and_dense() && !self.is_conj() && !self.is_neg() && !widens &&
         hlo::syntax::IsSupported(self.scalar_type());
}

// Returns whether the copy has been started.
bool StartCopyToHost(const at::Tensor& self, const at::Tensor& source) {
  if (trace::Trace::Current() || device::Capture::Current()) return false;
  if (!device::IsPinned(self.const_data_ptr())) return false;
  c10::DeviceIndex index = source.device().index();
  DataRef data = DataFor(self, source);
  if (!data && CanArrangeOnDevice(self, source)) {
    at::Tensor arranged =
        device::NewTensor(index, self.scalar_type(), self.sizes(), self.strides());
    Record("assign_", {arranged, source});
    data = DataFor(self, arranged);
  }
  if (!data) return false;
  tape::HostArray host{self.mutable_data_ptr(), device::LendPinned(self.const_data_ptr(), index)};
  DeviceState::Lock(index)->Download(data, host);
  return true;
}

// Returns an array that shares the buffer of the tensor's data, but that no lock guards.
DataRef Snapshot(const at::Tensor& tensor, bool non_blocking) {
  Span span = ReadSpan(tensor);
  DeviceState::Access state = DeviceState::Lock(tensor.device().index());
  DataRef data = StateOf(tensor).data;
  if (!data) return {};
  state->Require(data, tape::Progress::kLaunched, tape::CutReason::kRead);
  // The other device would wait for a collective's result with no deadline.
  if (!non_blocking || state->executor().queue().HasDeadline()) {
    state->Require(data, tape::Progress::kFinished, tape::CutReason::kRead);
  }
  DataRef snapshot = tape::Data::New(data->type());
  snapshot->ShareContents(*data);
  if (data->on_host.value) snapshot->on_host.value = data->on_host.value->Snapshot();
  return snapshot;
}

}  // namespace

bool HaveSameBytes(const at::Tensor& a, const at::Tensor& b) {
  return a.dtype() == b.dtype() && a.is_conj() == b.is_conj() && a.is_neg() == b.is_neg() &&
         a.sizes() == b.sizes() && a.is_non_overlapping_and_dense() &&
         (a.strides() == b.strides() || (a.is_contiguous() && b.is_contiguous()));
}

at::Tensor Download(const at::Tensor& source) {
  size_t storage_bytes = source.storage().nbytes();
  if (storage_bytes > 2 * source.nbytes() + kSpareDownloadBytes) return Download(source.clone());
  trace::RequireFit(trace::GeometryOf(source));

  Span span = ReadSpan(source);
  DataRef data = DataOf(source);
  size_t data_bytes = data ? data->type().bytes() : 0;
  c10::Storage host = HostStorage(std::max(storage_bytes, data_bytes));
  auto* bytes = static_cast<char*>(host.mutable_data());
  if (data) DeviceState::Lock(source.device().index())->Download(data, {bytes});
  std::fill(bytes + data_bytes, bytes + host.nbytes(), 0);
  return device::SameView(source, host);
}

void CopyToHost(const at::Tensor& self, const at::Tensor& source, bool non_blocking) {
  device::AwaitTransfers(self, /*writes=*/true);
  if (non_blocking && StartCopyToHost(self, source)) return;
  if (DataRef data = DataFor(self, source)) {
    Span span = ReadSpan(source);
    DeviceState::Lock(source.device().index())->Download(data, {self.mutable_data_ptr()});
  } else {
    self.copy_(Download(source));
  }
}

void Upload(const at::Tensor& self, const at::Tensor& source, bool non_blocking) {
  if (source.is_cpu()) device::AwaitTransfers(source, /*writes=*/false);
  at::Tensor host = source;
  if (!source.is_cpu() || !HaveSameBytes(self, source)) {
    host = device::SameView(self, HostStorage(self.nbytes()));
    host.copy_(source);
  }
  Type type = trace::View(trace::GeometryOf(self), nullptr).DenseType();
  const void* bytes = host.const_data_ptr();
  if (trace::Trace::Current()) {
    std::string_view literal(static_cast<const char*>(bytes), host.nbytes());
    StateOf(self).traced = std::make_unique<hlo::Value>(hlo::Literal(type, literal));
    return;
  }

  // A graph keeps an upload as a constant. On CUDA, each replay would read pinned memory again.
  if (device::Capture::Current() && source.is_cpu() && device::IsPinned(source.const_data_ptr())) {
    device::Capture::Forbid("Copying from pinned memory");
  }
  c10::DeviceIndex index = self.device().index();
  tape::HostArray array{const_cast<void*>(bytes)};
  if (non_blocking) array.owner = device::LendPinned(bytes, index);
  Sharding sharding = SettleSharding(self, type.shape);
  DataRef data = DeviceState::Lock(index)->Upload(type, sharding, array);
  data->on_host.value = tape::HostValue::OfUpload(type, bytes);
  data->on_host.is_untyped = type.dtype == DType::Byte && type.shape.size() == 1;
  SetData(self, std::move(data));
}

at::Tensor Fetch(const at::Tensor& source, const at::Tensor& like, bool non_blocking) {
  c10::DeviceIndex index = like.device().index();
  if (!device::IsTpu(source)) {
    at::Tensor copy =
        device::NewTensor(index, like.scalar_type(), source.sizes(), device::DenseStrides(source));
    Upload(copy, source, non_blocking);
    return copy;
  }
  if (!device::FillsStorage(source)) return Fetch(source.clone(), like, non_blocking);

  at::Tensor copy = device::SameView(source, device::NewStorage(index, source.nbytes()));
  if (DataRef snapshot = Snapshot(source, non_blocking)) {
    DeviceState::Access state = DeviceState::Lock(index);
    state->recorder().ReportUpload(snapshot->type());
    DataRef& data = StateOf(copy).data;
    data = state->runner().Receive(*snapshot);
    data->on_host.value = snapshot->on_host.value;
  }
  return copy;
}

void RequireIntact(const std::vector<c10::Storage>& storages) {
  for (const c10::Storage& storage : storages) {
    DeviceState::Access state = DeviceState::Lock(storage.device().index());
    if (DataRef data = StateOf(storage).data) {
      state->Require(data, tape::Progress::kFinished, tape::CutReason::kSave);
    }
  }
}

bool NeedsRetyping(const at::Tensor& tensor) {
  const DataRef& data = StateOf(tensor).data;
  if (!data || !data->on_host.is_untyped || data->is_lost()) return false;
  DType dtype = tensor.scalar_type();
  int64_t bytes = data->type().bytes();
  bool fits =
      bytes % tensor.element_size() == 0 && std::cmp_equal(bytes, tensor.storage().nbytes());
  // A TPU keeps only about 48 bits of a float64, which would spoil the rest of the storage.
  bool is_lossy = !device::FillsStorage(tensor) && c10::toRealValueType(dtype) == DType::Double;
  return fits && !is_lossy && dtype != DType::Byte && dtype != DType::Bool;
}

void Retype(const at::Tensor& tensor) {
  DeviceState::Access state = DeviceState::Lock(tensor.device().index());
  if (!NeedsRetyping(tensor)) return;
  DataRef untyped = StateOf(tensor).data;
  Type type{{untyped->type().bytes() / tensor.element_size()},
            device::StoredDType(tensor.scalar_type())};
  if (device::FillsStorage(tensor))
    type = trace::View(trace::GeometryOf(tensor), nullptr).DenseType();
  DataRef typed = state->runner().Retype(untyped, type);
  // Another thread may have written to the storage meanwhile.
  if (StateOf(tensor).data == untyped) StateOf(tensor).Write(std::move(typed));
}

}  // namespace torch_tpu::dispatch
