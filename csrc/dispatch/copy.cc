#include "dispatch/copy.h"

#include <ATen/ExpandUtils.h>
#include <ATen/MemoryOverlap.h>
#include <ATen/ops/_local_scalar_dense_native.h>

#include "device/capture.h"
#include "device/library.h"
#include "device/state.h"
#include "device/tensor.h"
#include "dispatch/record.h"
#include "dispatch/segments.h"
#include "dispatch/transfer.h"
#include "trace/trace.h"

namespace torch_tpu::dispatch {
namespace {

using device::Capture;
using device::DeviceState;
using device::StateOf;

// Data is immutable, so two storages can share it until one of them is written. Returns whether
// sharing has done the copy.
bool ShareData(const at::Tensor& self, const at::Tensor& source) {
  if (trace::Trace::Current() || Capture::Current()) return false;
  if (!device::FillsStorage(self) || !device::FillsStorage(source) ||
      !HaveSameBytes(self, source)) {
    return false;
  }
  DeviceState::Access state = DeviceState::Lock(self.device().index());
  device::Storage& storage = StateOf(self);
  const tape::DataRef& data = StateOf(source).data;
  // If the source may yet fail, the copy has to be an op, which a fault can leave undone.
  bool is_sound = !data || (data->is_upload() && !data->FaultFor(tape::CurrentThread()));
  if (storage.data && storage.data != data && !is_sound) return false;
  // A storage keeps its sharding.
  if (storage.sharding && storage.sharding != StateOf(source).sharding) return false;
  storage.sharding = StateOf(source).sharding;
  if (!storage.data) storage.birth = state->recorder().OwnTape().latest();
  storage.data = data;
  return true;
}

void CopyWithinDevice(const at::Tensor& self, const at::Tensor& source) {
  if (ShareData(self, source)) return;
  at::assert_no_partial_overlap(self, source);
  Record("assign_", {self, source});
}

// PyTorch's kernel needs real addresses. Sharing the storage's data copies just as lazily.
at::Tensor LazyClone(const at::Tensor& self) {
  at::Tensor clone =
      device::SameView(self, device::NewStorage(self.device().index(), self.storage().nbytes()));
  TORCH_CHECK(!trace::Trace::Current(), "it clones a whole storage");
  Capture::Forbid("Cloning a storage lazily");
  DeviceState::Access state = DeviceState::Lock(self.device().index());
  StateOf(clone).birth = StateOf(self).birth;
  StateOf(clone).data = StateOf(self).data;
  return clone;
}

at::Tensor& Copy(at::Tensor& self, const at::Tensor& source, bool non_blocking) {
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
    CopyToHost(self, source, non_blocking);
    if (!non_blocking) Segments::OfThisThread().OnRead(self);
  } else if (!device::IsTpu(self)) {
    self.copy_(Download(source));
  } else if (source.device() == self.device()) {
    CopyWithinDevice(self, source);
  } else if (!device::IsTpu(source) && device::FillsStorage(self) &&
             self.numel() == source.numel() && (!Capture::Current() || trace::Trace::Current())) {
    Upload(self, source, non_blocking);
  } else {
    CopyWithinDevice(self, Fetch(source, self, non_blocking));
  }
  return self;
}

c10::Scalar Item(const at::Tensor& self) {
  TORCH_CHECK(self.numel() > 0, "_local_scalar_dense: Empty tensor not supported");
  return at::native::_local_scalar_dense_cpu(Download(self));
}

}  // namespace

void RegisterCopies() {
  auto& aten = device::NewLibrary();
  aten.impl("copy_", Copy);
  aten.impl("_lazy_clone", LazyClone);
  aten.impl("_local_scalar_dense", Item);
}

}  // namespace torch_tpu::dispatch
