#include "graph/data.h"

#include <cstring>

#include "graph/memory.h"
#include "graph/planner.h"
#include "pjrt/client.h"

namespace torch_tpu::graph {

namespace {

[[noreturn]] void ThrowLost(const std::exception_ptr& cause) {
  constexpr const char* kLost = "this tensor has lost its value: ";
  try {
    std::rethrow_exception(cause);
  } catch (const c10::OutOfMemoryError& error) {
    C10_THROW_ERROR(OutOfMemoryError, kLost + error.msg());
  } catch (const c10::Error& error) {
    C10_THROW_ERROR(Error, kLost + error.msg());
  }
}

void DownloadBuffer(const pjrt::Buffer& buffer, const Type& type, void* host) {
  try {
    buffer.Download(type, host);
  } catch (const c10::Error&) {
    if (std::exception_ptr failure = buffer.Failure()) ThrowLost(failure);
    throw;
  }
}

}  // namespace

PaddingRef PaddingOf(const bucket::Layout& layout, DType dtype) {
  if (!bucket::Moves(layout)) return nullptr;
  return std::make_shared<Padding>(layout, Type{bucket::Bounds(layout), dtype},
                                   bucket::HashOf(layout));
}

Data::~Data() { DropBuffer(); }

void Data::SetBuffer(pjrt::Buffer buffer) {
  buffer_ = std::move(buffer);
  BufferBytes(device_).Add(buffer_type().bytes());
}

void Data::DropBuffer() {
  if (buffer_) BufferBytes(device_).Subtract(buffer_type().bytes());
  buffer_.reset();
}

void Data::Lose(std::exception_ptr cause) {
  DropBuffer();
  error = std::move(cause);
}

void Data::RequireIntact() const {
  if (error) ThrowLost(error);
}

void Data::Download(void* host) const {
  if (stand_in) return stand_in->planner->Read(*this, host);
  if (!padding_) return DownloadBuffer(*buffer(), type(), host);
  std::vector<char> whole(buffer_type().bytes());
  DownloadBuffer(*buffer(), buffer_type(), whole.data());
  size_t width = c10::elementSize(type().dtype);
  bucket::ForEachRun(padding_->layout, [&](int64_t exact, int64_t padded, int64_t count) {
    std::memcpy(static_cast<char*>(host) + exact * width, &whole[padded * width], count * width);
  });
}

DataRef Data::Reuploaded(const PaddingRef& padding) const {
  std::vector<char> host(type().bytes());
  Download(host.data());
  return Upload(device_, type(), host.data(), padding);
}

void Data::SwapContents(Data& other) {
  std::swap(buffer_, other.buffer_);
  std::swap(padding_, other.padding_);
  std::swap(is_upload, other.is_upload);
}

DataRef Upload(int device, const Type& type, const void* host, const PaddingRef& padding) {
  auto data = c10::make_intrusive<Data>(device, std::make_shared<Type>(type));
  data->is_upload = true;
  data->SetPadding(padding);
  RequireMemory(device, data->buffer_type().bytes());
  std::vector<char> whole;
  if (padding) {
    whole.resize(data->buffer_type().bytes());
    size_t width = c10::elementSize(type.dtype);
    bucket::ForEachRun(padding->layout, [&](int64_t exact, int64_t padded, int64_t count) {
      std::memcpy(&whole[padded * width], static_cast<const char*>(host) + exact * width,
                  count * width);
    });
  }
  const pjrt::Client& client = pjrt::client();
  try {
    data->SetBuffer(client.Upload(client.devices().at(device), data->buffer_type(),
                                  padding ? whole.data() : host));
  } catch (const c10::OutOfMemoryError& error) {
    ThrowOutOfMemory(device, data->buffer_type().bytes(), error.msg());
  }
  return data;
}

DataRef Numbers::Get(const ElementBytes& bytes, DType dtype) {
  DataRef& data =
      uploaded_[Hash().Add(static_cast<uint64_t>(dtype)).Add({bytes.data(), bytes.size()})];
  if (!data) {
    data = Upload(device_, {{}, dtype}, bytes.data());
    data->number = bytes;
  }
  return data;
}

}  // namespace torch_tpu::graph
