#include "dispatch/copy.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ExpandUtils.h>
#include <ATen/MemoryOverlap.h>
#include <ATen/ops/_local_scalar_dense_native.h>
#include <c10/core/CPUAllocator.h>
#include <c10/util/FunctionRef.h>

#include "cache/executables.h"
#include "device/library.h"
#include "device/tensor.h"
#include "dispatch/record.h"
#include "execute/memory.h"
#include "pjrt/client.h"
#include "tape/tape.h"
#include "tools/plan.h"
#include "trace/trace.h"

namespace torch_tpu::device {
namespace {

using graph::DataRef;
using graph::Tape;

// Downloading this much more than a view needs is cheaper than running a program to cut it out.
constexpr size_t kSpareDownloadBytes = size_t{64} << 10;

constexpr const char* kRead = "a value is read";

c10::Storage HostStorage(size_t bytes) {
  return {c10::Storage::use_byte_size_t(), static_cast<int64_t>(bytes), c10::GetCPUAllocator()};
}

// Whether copying between the two moves whole storages, byte for byte.
bool HaveSameBytes(const at::Tensor& a, const at::Tensor& b) {
  return a.dtype() == b.dtype() && a.is_conj() == b.is_conj() && a.is_neg() == b.is_neg() &&
         a.sizes() == b.sizes() && a.is_non_overlapping_and_dense() &&
         (a.strides() == b.strides() || (a.is_contiguous() && b.is_contiguous()));
}

void SetData(const at::Tensor& tensor, DataRef data) {
  auto tape = Tape::Lock(tensor.device().index());
  graph::Storage& state = StateOf(tensor);
  state.birth_epoch = data && data->IsResident() ? 0 : tape->epoch();
  state.data = std::move(data);
}

// Calls `read` with the data of a tensor's storage, or with null if nothing has been written. The
// device may still be computing it: a transfer that is queued behind that saves a round trip.
void Observe(const at::Tensor& tensor, c10::function_ref<void(const graph::Data*)> read) {
  TORCH_CHECK(!Trace::Current(), "it reads a value on the host");
  Span span("tpu::read", [&] {
    return Note{
        Spelling({tensor.sizes().vec(), tensor.scalar_type()}),
        "the host waits for the device here, so read less often, or several values at once"};
  });
  auto tape = Tape::Lock(tensor.device().index());
  tape->Launch(kRead);
  graph::Queue& queue = tape->queue();
  queue.WaitIfLimited();
  const graph::Data* data = StateOf(tensor).data.get();
  if (data) data->RequireIntact();
  int64_t failures = queue.failures();
  std::exception_ptr error;
  try {
    read(data);
  } catch (const c10::Error&) {
    error = std::current_exception();
  }
  queue.Wait();
  if (data && queue.failures() > failures) {
    // The execution that has failed may have been this value's own.
    data->RequireIntact();
    return read(data);
  }
  if (error) std::rethrow_exception(error);
}

// A CPU tensor with the same geometry, on a copy of the storage.
at::Tensor Download(const at::Tensor& source) {
  size_t storage_bytes = source.storage().nbytes();
  if (storage_bytes > 2 * source.nbytes() + kSpareDownloadBytes) return Download(source.clone());
  graph::RequireFit(GeometryOf(source));

  c10::Storage host;
  Observe(source, [&](const graph::Data* data) {
    size_t data_bytes = data ? data->type().bytes() : 0;
    host = HostStorage(std::max(storage_bytes, data_bytes));
    auto* bytes = static_cast<char*>(host.mutable_data());
    if (data) data->Download(bytes);
    std::fill(bytes + data_bytes, bytes + host.nbytes(), 0);
  });
  return SameView(source, host);
}

void CopyToHost(const at::Tensor& self, const at::Tensor& source) {
  bool is_direct = FillsStorage(source) && HaveSameBytes(self, source);
  if (is_direct) {
    Observe(source, [&](const graph::Data* data) {
      is_direct = data && std::cmp_equal(data->type().bytes(), self.nbytes());
      if (is_direct) data->Download(self.mutable_data_ptr());
    });
  }
  if (!is_direct) self.copy_(Download(source));
}

DataRef UploadWithRoom(int device, const Type& type, const void* host) {
  try {
    return graph::Upload(device, type, host);
  } catch (const c10::OutOfMemoryError&) {
    // Deleted tensors keep their memory until the ops that read them have run.
    Tape::Lock(device)->Settle("an upload needs memory");
    cache::ReleaseIdleExecutables();
    return graph::Upload(device, type, host);
  }
}

DataRef UploadArray(int device, const Type& type, const void* host) {
  std::shared_ptr<graph::Planner> planner = PlannerOf(device);
  DataRef data = planner ? planner->Upload(type, host) : UploadWithRoom(device, type, host);
  data->host_value = graph::HostValue::OfUpload(type, host);
  return data;
}

// `self` must fill its storage.
void Upload(const at::Tensor& self, const at::Tensor& source) {
  at::Tensor host = source;
  if (!source.is_cpu() || !HaveSameBytes(self, source)) {
    host = SameView(self, HostStorage(self.nbytes()));
    host.copy_(source);
  }
  Type type = graph::View(GeometryOf(self), nullptr).DenseType();
  if (Trace::Current()) {
    std::string_view bytes(static_cast<const char*>(host.const_data_ptr()), host.nbytes());
    StateOf(self).traced = std::make_unique<hlo::Value>(hlo::Literal(type, bytes));
    return;
  }
  DataRef data = UploadArray(self.device().index(), type, host.const_data_ptr());
  data->untyped = type.dtype == DType::Byte && type.shape.size() == 1;
  SetData(self, std::move(data));
}

// A copy of `source` on the device of `like`.
at::Tensor Fetch(const at::Tensor& source, const at::Tensor& like) {
  c10::DeviceIndex device = like.device().index();
  if (!IsTpu(source)) {
    at::Tensor copy = NewTensor(device, like.scalar_type(), source.sizes(), DenseStrides(source));
    Upload(copy, source);
    return copy;
  }
  if (!FillsStorage(source)) return Fetch(source.clone(), like);
  at::Tensor copy = SameView(source, NewStorage(device, source.nbytes()));
  DataRef moved;
  std::shared_ptr<graph::Planner> planner = PlannerOf(device);
  Observe(source, [&](const graph::Data* data) {
    if (!data) return;
    if (planner) {
      moved = planner->StandInFor(data->type(), {});
      return;
    }
    graph::RequireMemory(device, data->buffer_type().bytes());
    moved = c10::make_intrusive<graph::Data>(device, std::make_shared<Type>(data->type()));
    moved->SetPadding(data->padding());
    if (data->host_value) moved->host_value = data->host_value->Snapshot();
    moved->SetBuffer(data->buffer()->CopyTo(pjrt::client().devices().at(device)));
  });
  SetData(copy, std::move(moved));
  return copy;
}

// Data is immutable, so two storages can share it until one of them is written. Returns whether
// that has done the copy.
bool ShareData(const at::Tensor& self, const at::Tensor& source) {
  if (Trace::Current() || !FillsStorage(self) || !FillsStorage(source) ||
      !HaveSameBytes(self, source)) {
    return false;
  }
  auto tape = Tape::Lock(self.device().index());
  graph::Storage& state = StateOf(self);
  const DataRef& data = StateOf(source).data;
  // If the source may yet fail, the copy has to be an op, which a fault can leave undone.
  bool is_sound = !data || (data->is_upload && !data->FaultFor(graph::CurrentThread()));
  if (state.data && state.data != data && !is_sound) return false;
  if (!state.data) state.birth_epoch = tape->epoch();
  state.data = data;
  return true;
}

void CopyWithinDevice(const at::Tensor& self, const at::Tensor& source) {
  if (ShareData(self, source)) return;
  at::assert_no_partial_overlap(self, source);
  Record("assign_", {self, source});
}

// PyTorch's kernel needs real addresses. Sharing the storage's data copies just as lazily.
at::Tensor LazyClone(const at::Tensor& self) {
  at::Tensor clone = SameView(self, NewStorage(self.device().index(), self.storage().nbytes()));
  TORCH_CHECK(!Trace::Current(), "it clones a whole storage");
  auto tape = Tape::Lock(self.device().index());
  StateOf(clone).birth_epoch = StateOf(self).birth_epoch;
  StateOf(clone).data = StateOf(self).data;
  return clone;
}

at::Tensor& Copy(at::Tensor& self, const at::Tensor& source, bool /*non_blocking*/) {
  TORCH_CHECK(at::infer_size(self.sizes(), source.sizes()) == self.sizes(), "output with shape ",
              self.sizes(), " doesn't match the broadcast shape ", source.sizes());
  if (self.numel() == 0 || self.is_same(source) || self.is_meta()) return self;
  TORCH_CHECK_NOT_IMPLEMENTED(!source.is_meta(), "Cannot copy out of meta tensor; no data!");
  if (source.is_complex() && !self.is_complex() && self.scalar_type() != DType::Bool) {
    TORCH_WARN_ONCE("Casting complex values to real discards the imaginary part");
  }

  if (source._is_zerotensor()) {
    self.zero_();
  } else if (self.is_cpu()) {
    CopyToHost(self, source);
  } else if (!IsTpu(self)) {
    self.copy_(Download(source));
  } else if (source.device() == self.device()) {
    CopyWithinDevice(self, source);
  } else if (!IsTpu(source) && FillsStorage(self) && self.numel() == source.numel()) {
    Upload(self, source);
  } else {
    CopyWithinDevice(self, Fetch(source, self));
  }
  return self;
}

c10::Scalar Item(const at::Tensor& self) {
  TORCH_CHECK(self.numel() > 0, "_local_scalar_dense: Empty tensor not supported");
  return at::native::_local_scalar_dense_cpu(Download(self));
}

}  // namespace

void Retype(const at::Tensor& tensor) {
  DataRef& data = StateOf(tensor).data;
  int64_t bytes = data->type().bytes();
  if (data->is_lost() || tensor.scalar_type() == DType::Byte ||
      tensor.scalar_type() == DType::Bool || bytes % tensor.element_size() != 0 ||
      bytes != static_cast<int64_t>(tensor.storage().nbytes())) {
    return;
  }
  // A TPU keeps only about 48 bits of a float64, which would spoil the rest of the storage.
  if (!FillsStorage(tensor) && c10::toRealValueType(tensor.scalar_type()) == DType::Double) return;
  Type type = FillsStorage(tensor)
                  ? graph::View(GeometryOf(tensor), nullptr).DenseType()
                  : Type{{bytes / tensor.element_size()}, StoredDType(tensor.scalar_type())};
  std::shared_ptr<const graph::StandIn> stand_in = data->stand_in;
  if (stand_in && !stand_in->value.data) {
    data = stand_in->planner->StandInFor(type, {});
    return;
  }
  std::vector<char> host(bytes);
  data->Download(host.data());
  data = stand_in ? stand_in->planner->Upload(type, host.data())
                  : graph::Upload(data->device(), type, host.data());
  data->host_value = graph::HostValue::OfUpload(type, host.data());
}

void RequireIntact(const std::vector<c10::Storage>& storages) {
  for (const c10::Storage& storage : storages) {
    auto tape = Tape::Lock(storage.device().index());
    tape->Settle("tensors are about to be saved");
    if (const DataRef& data = StateOf(storage).data) data->RequireIntact();
  }
}

void RegisterCopies() {
  auto& aten = NewLibrary();
  aten.impl("copy_", Copy);
  aten.impl("_lazy_clone", LazyClone);
  aten.impl("_local_scalar_dense", Item);
}

}  // namespace torch_tpu::device
