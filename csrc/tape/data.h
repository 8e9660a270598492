#pragma once

#include <c10/util/intrusive_ptr.h>

#include <memory>
#include <optional>

#include "base/lru.h"
#include "hlo/instruction.h"
#include "padding/layout.h"
#include "pjrt/buffer.h"
#include "tape/fault.h"
#include "tape/host_value.h"

namespace torch_tpu::graph {

using TypeRef = std::shared_ptr<const Type>;

// How an array lies in a larger buffer.
struct Padding {
  padding::Layout layout;
  Type buffer_type;
  Hash id;
};
// Null stands for none.
using PaddingRef = std::shared_ptr<const Padding>;

PaddingRef PaddingOf(const padding::Layout& layout, DType dtype);

struct StandIn;

// An immutable array: waiting on a tape, in a buffer, only planned, or lost to a fault.
class Data : public c10::intrusive_ptr_target {
 public:
  Data(int device, TypeRef type) : device_(device), type_(std::move(type)) {}

  int device() const { return device_; }
  const Type& type() const { return *type_; }
  const pjrt::Buffer* buffer() const { return buffer_ ? &buffer_->buffer : nullptr; }
  void SetBuffer(pjrt::Buffer buffer);
  void DropBuffer() { buffer_ = nullptr; }
  // Whether another Data has the same buffer, which therefore must not be donated.
  bool SharesBuffer() const { return buffer_.use_count() > 1; }
  // Whether it takes device memory, or would if its plan were run.
  bool IsResident() const { return buffer_ || stand_in; }

  // Only programs and transfers see the padding. It is set before the buffer, and either may be
  // replaced under the tape's lock.
  const PaddingRef& padding() const { return padding_; }
  void SetPadding(PaddingRef padding) { padding_ = std::move(padding); }
  const Type& buffer_type() const { return padding_ ? padding_->buffer_type : *type_; }

  // Waits for the array and copies it to `host`, in row-major order and without padding.
  void Download(void* host) const;
  // The same array with another padding, by way of the host.
  c10::intrusive_ptr<Data> Reuploaded(const PaddingRef& padding) const;
  // Takes the buffer and the padding of an array of the same type.
  void ShareContents(const Data& other);

  // Takes the array's value away for good.
  void Lose(FaultRef fault);
  // Marks the result of an update in place that did not happen, and whose buffer has the value from
  // before. The fault's thread cannot use that value until the fault has been reported.
  void MarkSkipped(FaultRef fault);
  bool is_lost() const { return is_lost_; }
  // What keeps this thread from using the array, or null.
  FaultRef FaultFor(ThreadId thread) const;
  // Raises that fault, for the calling thread.
  void RequireIntact() const;

  // c10 calls this when only weak references are left, which must not keep any memory.
  void release_resources() override;

  // Within a plan, it has this instead of a buffer.
  std::shared_ptr<const StandIn> stand_in;
  // Null unless the host knows the array too.
  HostValueRef host_value;
  // Uploaded as plain bytes, as by torch.load, so its real dtype shows only when it is used.
  bool untyped = false;
  // It came from the host, and so no program has to finish before it can be read.
  bool is_upload = false;
  // An earlier recording, which waits for the device, still has a reference to it.
  bool is_in_flush = false;
  // Set for a number that many ops share, so that it can be uploaded again.
  std::optional<ElementBytes> number;

  // Its place on the tape, valid while `epoch` is the tape's.
  uint64_t epoch = 0;
  int slot = 0;

 private:
  // A buffer that counts towards its device's memory.
  struct CountedBuffer {
    CountedBuffer(pjrt::Buffer buffer, int device, int64_t bytes);
    ~CountedBuffer();

    pjrt::Buffer buffer;
    int device;
    int64_t bytes;
  };

  int device_;
  bool is_lost_ = false;
  TypeRef type_;
  PaddingRef padding_;
  std::shared_ptr<const CountedBuffer> buffer_;
  FaultRef fault_;
};
using DataRef = c10::intrusive_ptr<Data>;

// Whether anything still refers to the array, apart from this slot of a recording.
inline bool IsLive(const DataRef& slot) { return slot.use_count() > 1U + slot->is_in_flush; }

DataRef Upload(int device, const Type& type, const void* host, const PaddingRef& padding = nullptr);

// The scalars that were uploaded lately, for reuse.
class RuntimeScalars {
 public:
  explicit RuntimeScalars(int device) : device_(device) {}

  DataRef Get(const ElementBytes& bytes, DType dtype);

 private:
  int device_;
  Lru<DataRef> uploaded_{1024};
};

// What stands behind a PyTorch storage. A write replaces `data`, under the tape's lock.
struct Storage {
  // Null until the first write.
  DataRef data;
  // Within a plan: what it held before, and gets back.
  DataRef unplanned;
  // The tape that first wrote it. Offsets into older storages are run-time values.
  uint64_t birth_epoch = 0;

  // Placeholders, which exist only while an op is being lowered, hold this instead of data.
  std::unique_ptr<hlo::Value> traced;
};

}  // namespace torch_tpu::graph
