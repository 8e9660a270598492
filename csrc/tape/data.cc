#include "tape/data.h"

#include <cstring>

#include "execute/memory.h"
#include "pjrt/client.h"
#include "tools/planner.h"

namespace torch_tpu::graph {

PaddingRef PaddingOf(const padding::Layout& layout, DType dtype) {
  if (!padding::IsDynamic(layout)) return nullptr;
  return std::make_shared<Padding>(layout, Type{padding::Bounds(layout), dtype},
                                   padding::HashOf(layout));
}

Data::CountedBuffer::CountedBuffer(pjrt::Buffer buffer, int device, int64_t bytes)
    : buffer(std::move(buffer)), device(device), bytes(bytes) {
  BufferBytes(device).Add(bytes);
}

Data::CountedBuffer::~CountedBuffer() { BufferBytes(device).Subtract(bytes); }

void Data::release_resources() {
  buffer_ = nullptr;
  host_value = nullptr;
}

void Data::SetBuffer(pjrt::Buffer buffer) {
  buffer_ = std::make_shared<CountedBuffer>(std::move(buffer), device_, buffer_type().bytes());
}

void Data::Lose(FaultRef fault) {
  MarkSkipped(std::move(fault));
  is_lost_ = true;
  buffer_ = nullptr;
}

void Data::MarkSkipped(FaultRef fault) {
  fault_ = std::move(fault);
  is_lost_ = false;
  host_value = nullptr;
}

FaultRef Data::FaultFor(ThreadId thread) const {
  if (!fault_) return nullptr;
  return is_lost_ || (!fault_->is_reported && fault_->thread == thread) ? fault_ : nullptr;
}

void Data::RequireIntact() const {
  if (FaultRef fault = FaultFor(CurrentThread())) fault->Raise();
}

void Data::Download(void* host) const {
  if (stand_in) return stand_in->planner->Read(*this, host);
  if (!padding_) return buffer()->Download(type(), host);
  std::vector<char> whole(buffer_type().bytes());
  buffer()->Download(buffer_type(), whole.data());
  size_t width = c10::elementSize(type().dtype);
  padding::ForEachRun(padding_->layout, [&](int64_t exact, int64_t padded, int64_t count) {
    std::memcpy(static_cast<char*>(host) + exact * width, &whole[padded * width], count * width);
  });
}

DataRef Data::Reuploaded(const PaddingRef& padding) const {
  std::vector<char> host(type().bytes());
  Download(host.data());
  DataRef copy = Upload(device_, type(), host.data(), padding);
  copy->fault_ = fault_;
  return copy;
}

void Data::ShareContents(const Data& other) {
  buffer_ = other.buffer_;
  padding_ = other.padding_;
  is_upload = other.is_upload;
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
    padding::ForEachRun(padding->layout, [&](int64_t exact, int64_t padded, int64_t count) {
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

DataRef RuntimeScalars::Get(const ElementBytes& bytes, DType dtype) {
  DataRef& data =
      uploaded_[Hash().Add(static_cast<uint64_t>(dtype)).Add({bytes.data(), bytes.size()})];
  if (!data) {
    data = Upload(device_, {{}, dtype}, bytes.data());
    data->number = bytes;
    data->host_value = HostValue::OfUpload(data->type(), bytes.data());
  }
  return data;
}

}  // namespace torch_tpu::graph
