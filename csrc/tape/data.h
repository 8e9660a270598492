#pragma once

#include <c10/util/intrusive_ptr.h>

#include <memory>
#include <optional>
#include <variant>

#include "base/metrics.h"
#include "padding/padding.h"
#include "pjrt/buffer.h"
#include "tape/fault.h"
#include "tape/host_value.h"

namespace torch_tpu::tape {

using padding::PaddingRef;
using TypeRef = std::shared_ptr<const Type>;

class Data;
using DataRef = c10::intrusive_ptr<Data>;

// A buffer whose bytes count towards a device's memory for as long as it exists.
class CountedBuffer {
 public:
  CountedBuffer(pjrt::Buffer buffer, Gauge& gauge, int64_t bytes);
  CountedBuffer(const CountedBuffer&) = delete;
  CountedBuffer& operator=(const CountedBuffer&) = delete;
  ~CountedBuffer();

  const pjrt::Buffer& get() const { return buffer_; }

 private:
  pjrt::Buffer buffer_;
  Gauge& gauge_;
  int64_t bytes_;
};
using BufferRef = std::shared_ptr<const CountedBuffer>;

// What an array has in the place of a buffer within a plan. The planner derives its own from this.
struct FakeBuffer {
  virtual ~FakeBuffer() = default;
};

// An array's bytes on the host. With them, a padded copy needs neither a program nor a download.
struct HostCopy {
  // Both are null once newer uploads have taken the room.
  std::shared_ptr<const char[]> bytes;
  // The latest padded copy, for the next program that wants the same padding.
  DataRef padded;
};

// The sharding that the successive values of a storage have in common, while their shape stays.
struct StorageSharding {
  Dims shape;
  // The first value that gets a buffer sets this, unless the user has.
  std::optional<Sharding> settled;
  bool is_chosen = false;
};

// An immutable array. A tensor's storage points to one, and a write points the storage to another.
// The device's lock guards all of it but the type.
class Data : public c10::intrusive_ptr_target {
 public:
  // The array is the result of an op that is still on a thread's tape.
  struct Recorded {
    ThreadId thread;
    int slot;
  };
  // No program has written the array yet, or nothing needs it any more.
  struct Unwritten {};
  // The array is in a buffer, which the device may still be filling.
  struct Resident {
    BufferRef buffer;
  };
  struct Planned {
    std::shared_ptr<const FakeBuffer> buffer;
  };
  // The op that was to compute the array has failed, or an op before it.
  struct Lost {
    FaultRef fault;
  };
  using State = std::variant<Unwritten, Recorded, Resident, Planned, Lost>;

  explicit Data(TypeRef type, State state = Unwritten())
      : type_(std::move(type)), state_(std::move(state)) {}
  static DataRef New(const Type& type, State state = Unwritten()) {
    return c10::make_intrusive<Data>(std::make_shared<Type>(type), std::move(state));
  }

  const Type& type() const { return *type_; }

  // Returns null if the array is in another state.
  template <typename Kind>
  const Kind* As() const {
    return std::get_if<Kind>(&state_);
  }
  void Become(State state) { state_ = std::move(state); }
  bool is_lost() const { return As<Lost>() != nullptr; }

  // Null unless the array is resident.
  const pjrt::Buffer* buffer() const;
  void DropBuffer();
  // Whether another array or a transfer has the same buffer, which therefore must not be donated.
  bool SharesBuffer() const;
  // Takes the buffer, the padding and the sharding of another array of the same type.
  void ShareContents(const Data& other);

  // Only programs and transfers see the padding. It is set before the buffer is.
  const PaddingRef& padding() const { return padding_; }
  void SetPadding(PaddingRef padding) { padding_ = std::move(padding); }
  const Type& buffer_type() const { return padding_ ? padding_->buffer_type : *type_; }

  // On a mesh, the buffer's sharding is known as soon as its program has been partitioned.
  bool has_sharding() const { return sharding_.has_value(); }
  Sharding sharding() const { return sharding_.value_or(Sharding()); }
  void SetSharding(Sharding sharding) { sharding_ = sharding; }
  Type shard_type() const { return sharding().ShardType(buffer_type()); }
  // The buffer's bytes on all of the device's chips together.
  int64_t held_bytes() const {
    return IsOnMesh() ? shard_type().bytes() * mesh().size() : buffer_type().bytes();
  }

  // The ticket of the work that computes the array. An upload has none.
  Ticket ticket() const { return ticket_; }
  void SetTicket(Ticket ticket) { ticket_ = ticket; }
  bool is_upload() const { return ticket_ == kNoTicket && As<Resident>(); }

  void Lose(FaultRef fault);
  // Marks the result of an update in place that did not happen. Its buffer has the value from
  // before, which the fault's thread cannot use until the fault has been reported.
  void MarkSkipped(FaultRef fault);
  // Returns the fault that keeps `thread` from using the array, or null.
  FaultRef FaultFor(ThreadId thread) const;

  // c10 calls this when only weak references are left, which must not keep any memory.
  void release_resources() override;

  // What the host knows about the array, apart from its state.
  struct OnHost {
    // Set for integers that the host can compute too.
    HostValueRef value;
    std::shared_ptr<HostCopy> copy;
    // Set for a runtime scalar, which many ops share and so has to outlive a failed upload.
    std::optional<ElementBytes> scalar;
    // The array was uploaded as plain bytes, as by torch.load. Its first use shows its real dtype.
    bool is_untyped = false;
  };
  OnHost on_host;
  // The array is the result of an op such as `nonzero`, whose shape depends on values.
  bool is_sized_by_values = false;
  // Null without a mesh, and for an array that no storage has pointed to.
  std::shared_ptr<StorageSharding> storage_sharding;

 private:
  TypeRef type_;
  State state_;
  PaddingRef padding_;
  std::optional<Sharding> sharding_;
  Ticket ticket_ = kNoTicket;
  FaultRef skipped_by_;
};

}  // namespace torch_tpu::tape
