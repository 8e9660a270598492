#pragma once

#include <algorithm>
#include <cstring>
#include <numeric>
#include <span>

#include "events.h"

// Device memory, which only transfers can reach.
namespace strict {

struct Element {
  const char* name;
  int64_t bytes;
};

inline const std::map<PJRT_Buffer_Type, Element>& Elements() {
  static const auto& elements =
      *new std::map<PJRT_Buffer_Type, Element>{{PJRT_Buffer_Type_PRED, {"i1", 1}},
                                               {PJRT_Buffer_Type_S8, {"i8", 1}},
                                               {PJRT_Buffer_Type_S16, {"i16", 2}},
                                               {PJRT_Buffer_Type_S32, {"i32", 4}},
                                               {PJRT_Buffer_Type_S64, {"i64", 8}},
                                               {PJRT_Buffer_Type_U8, {"ui8", 1}},
                                               {PJRT_Buffer_Type_U16, {"ui16", 2}},
                                               {PJRT_Buffer_Type_U32, {"ui32", 4}},
                                               {PJRT_Buffer_Type_U64, {"ui64", 8}},
                                               {PJRT_Buffer_Type_F16, {"f16", 2}},
                                               {PJRT_Buffer_Type_BF16, {"bf16", 2}},
                                               {PJRT_Buffer_Type_F32, {"f32", 4}},
                                               {PJRT_Buffer_Type_F64, {"f64", 8}},
                                               {PJRT_Buffer_Type_C64, {"complex<f32>", 8}},
                                               {PJRT_Buffer_Type_C128, {"complex<f64>", 16}},
                                               {PJRT_Buffer_Type_F8E5M2, {"f8E5M2", 1}},
                                               {PJRT_Buffer_Type_F8E4M3FN, {"f8E4M3FN", 1}},
                                               {PJRT_Buffer_Type_F8E5M2FNUZ, {"f8E5M2FNUZ", 1}},
                                               {PJRT_Buffer_Type_F8E4M3FNUZ, {"f8E4M3FNUZ", 1}}};
  return elements;
}

struct Type {
  std::vector<int64_t> shape;
  PJRT_Buffer_Type element;

  int64_t Width() const { return Elements().at(element).bytes; }
  int64_t Bytes() const {
    int64_t bytes = Width();
    for (int64_t extent : shape) bytes *= extent;
    return bytes;
  }
  std::vector<int64_t> RowMajorStrides() const {
    std::vector<int64_t> strides(shape.size(), Width());
    for (size_t dim = shape.size(); dim > 1; --dim)
      strides[dim - 2] = strides[dim - 1] * shape[dim - 1];
    return strides;
  }
  bool operator==(const Type&) const = default;
};

struct Array {
  Array(Type type, PJRT_Device* device, std::shared_ptr<Memory> memory)
      : type(std::move(type)), device(device), memory(std::move(memory)) {}
  Array(const Array&) = delete;
  Array& operator=(const Array&) = delete;
  ~Array() {
    FailureOf([&] { CPU_CALL(Buffer_Destroy, .buffer = contents); });
  }

  Type type;
  PJRT_Device* device;
  std::shared_ptr<Memory> memory;
  // The CPU plugin's buffer, which is set once `filled` is ready.
  PJRT_Buffer* contents = nullptr;
  OutcomeRef filled;
};
using ArrayRef = std::shared_ptr<Array>;

inline ArrayRef NewArray(const Type& type, PJRT_Device* device) {
  return std::make_shared<Array>(type, device, std::make_shared<Memory>(device, type.Bytes()));
}

struct Buffer {
  // Null once the buffer has been donated.
  ArrayRef array;
  Counted<&Numbers::live_buffers> counted;
};

inline PJRT_Buffer* NewBuffer(ArrayRef array) {
  return reinterpret_cast<PJRT_Buffer*>(new Buffer{std::move(array)});
}

inline Buffer& BufferOf(PJRT_Buffer* buffer) {
  Require(buffer, "a buffer is null");
  return *reinterpret_cast<Buffer*>(buffer);
}

inline ArrayRef ArrayOf(PJRT_Buffer* buffer) {
  Require(BufferOf(buffer).array != nullptr, "a buffer is used after it was donated");
  return BufferOf(buffer).array;
}

inline void Finish(PJRT_Event* event) {
  std::optional<Failure> failure = FailureOf([&] { CPU_CALL(Event_Await, .event = event); });
  CPU_CALL(Event_Destroy, .event = event);
  if (failure) throw Failure(*failure);
}

// Writes in row-major order the elements that lie `strides` bytes apart.
inline void Gather(const Type& type, const std::vector<int64_t>& strides, const char* from,
                   char* to) {
  // The innermost dimensions that have no gaps are copied as one run.
  int64_t run = type.Width(), bytes = type.Bytes();
  size_t outer = strides.size();
  while (outer > 0 && strides[outer - 1] == run) run *= type.shape[--outer];
  for (int64_t written = 0; written < bytes; written += run) {
    int64_t rest = written / run, offset = 0;
    for (size_t dim = outer; dim-- > 0; rest /= type.shape[dim])
      offset += rest % type.shape[dim] * strides[dim];
    std::memcpy(to + written, from + offset, run);
  }
}

inline void Upload(PJRT_Client_BufferFromHostBuffer_Args& args) {
  Require(args.device && Elements().contains(args.type), "an upload lacks its device or type");
  Require(args.num_byte_strides == 0 || args.num_byte_strides == args.num_dims,
          "an upload does not have one stride for each dimension");
  ArrayRef array = NewArray({{args.dims, args.dims + args.num_dims}, args.type}, args.device);
  std::vector<int64_t> strides(args.byte_strides, args.byte_strides + args.num_byte_strides);
  if (strides.empty()) strides = array->type.RowMajorStrides();
  auto read = [type = array->type, strides, host = static_cast<const char*>(args.data)] {
    auto plain = std::make_shared<std::string>(type.Bytes(), '\0');
    Gather(type, strides, host, plain->data());
    return plain;
  };
  // Under any other semantics, the device reads the caller's memory late, during the upload.
  std::shared_ptr<std::string> copy;
  if (args.host_buffer_semantics == PJRT_HostBufferSemantics_kImmutableOnlyDuringCall)
    copy = read();
  array->filled = Later({args.device}, [array, read, copy, call = args]() mutable {
    MaybeFail("late_upload");
    if (!copy) copy = read();
    call.data = copy->data();
    call.dims = array->type.shape.data();
    call.byte_strides = nullptr;
    call.num_byte_strides = 0;
    call.host_buffer_semantics = PJRT_HostBufferSemantics_kImmutableOnlyDuringCall;
    Check(cpu->PJRT_Client_BufferFromHostBuffer(&call));
    array->contents = call.buffer;
    Finish(call.done_with_host_buffer);
  });
  args.done_with_host_buffer = NewEvent(array->filled);
  args.buffer = NewBuffer(array);
}

// Writes a row-major array in the order `minor_to_major`.
inline void Rearrange(const Type& type, const char* from,
                      const std::vector<int64_t>& minor_to_major, char* to) {
  Type transposed{.element = type.element};
  std::vector<int64_t> strides, row_major = type.RowMajorStrides();
  for (size_t i = minor_to_major.size(); i-- > 0;) {
    transposed.shape.push_back(type.shape[minor_to_major[i]]);
    strides.push_back(row_major[minor_to_major[i]]);
  }
  Gather(transposed, strides, from, to);
}

inline void Download(PJRT_Buffer_ToHostBuffer_Args& args) {
  ArrayRef array = ArrayOf(args.src);
  size_t bytes = array->type.Bytes();
  if (!args.dst) {
    args.dst_size = bytes;
    return;
  }
  Require(args.dst_size >= bytes, "a download's destination is too small");
  // The device's own layout is column-major.
  std::vector<int64_t> order(array->type.shape.size());
  std::iota(order.begin(), order.end(), 0);
  if (const PJRT_Buffer_MemoryLayout* layout = args.host_layout) {
    const PJRT_Buffer_MemoryLayout_Tiled& tiled = layout->tiled;
    Require(layout->struct_size == PJRT_Buffer_MemoryLayout_STRUCT_SIZE &&
                layout->type == PJRT_Buffer_MemoryLayout_Type_Tiled &&
                tiled.struct_size == PJRT_Buffer_MemoryLayout_Tiled_STRUCT_SIZE &&
                tiled.num_tiles == 0 &&
                std::ranges::is_permutation(
                    order, std::span(tiled.minor_to_major, tiled.minor_to_major_size)),
            "a download's layout does not suit its array");
    order.assign(tiled.minor_to_major, tiled.minor_to_major + order.size());
  }
  auto* host = static_cast<char*>(args.dst);
  std::memset(host, 0xAB, bytes);
  args.event = NewEvent(Later({array->device}, [=] {
    array->filled->Await();
    MaybeFail("late_download");
    std::vector<char> plain(bytes + 1);
    Finish(CPU_CALL(Buffer_ToHostBuffer, .src = array->contents, .dst = plain.data(),
                    .dst_size = bytes)
               .event);
    Rearrange(array->type, plain.data(), order, host);
  }));
}

inline void CopyToDevice(PJRT_Buffer_CopyToDevice_Args& args) {
  ArrayRef source = ArrayOf(args.buffer);
  Require(args.dst_device != source->device, "a buffer is copied to its own device");
  ArrayRef copy = NewArray(source->type, args.dst_device);
  copy->filled = Later({source->device}, [=] {
    source->filled->Await();
    copy->contents =
        CPU_CALL(Buffer_CopyToDevice, .buffer = source->contents, .dst_device = copy->device)
            .dst_buffer;
    Finish(CPU_CALL(Buffer_ReadyEvent, .buffer = copy->contents).event);
  });
  args.dst_buffer = NewBuffer(copy);
}

inline void ReadyEvent(PJRT_Buffer_ReadyEvent_Args& args) {
  args.event = NewEvent(ArrayOf(args.buffer)->filled);
}

inline void IsDeleted(PJRT_Buffer_IsDeleted_Args& args) {
  args.is_deleted = !BufferOf(args.buffer).array;
}

inline void DestroyBuffer(PJRT_Buffer_Destroy_Args& args) {
  Require(!is_in_callback, "a buffer is destroyed within a callback");
  if (args.buffer) delete &BufferOf(args.buffer);
}

inline void MemoryStats(PJRT_Device_MemoryStats_Args& args) {
  Require(args.device, "a device is null");
  args.bytes_in_use = Memory::InUse(args.device);
  args.bytes_limit = numbers.bytes_limit;
  args.bytes_limit_is_set = true;
}

}  // namespace strict
