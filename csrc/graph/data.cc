#include "graph/data.h"

#include <cstring>

#include "graph/memory.h"
#include "pjrt/client.h"

namespace torch_tpu::graph {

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

void Data::Download(void* host) const {
  if (!padding_) return buffer()->Download(type(), host).Await();
  std::vector<char> whole(buffer_type().bytes());
  buffer()->Download(buffer_type(), whole.data()).Await();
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
  data->SetBuffer(client.Upload(client.devices().at(device), data->buffer_type(),
                                padding ? whole.data() : host));
  return data;
}

DataRef Numbers::Get(const ElementBytes& bytes, DType dtype) {
  DataRef& data =
      uploaded_[Hash().Add(static_cast<uint64_t>(dtype)).Add({bytes.data(), bytes.size()})];
  if (!data) data = Upload(device_, {{}, dtype}, bytes.data());
  return data;
}

}  // namespace torch_tpu::graph
