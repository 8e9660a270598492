#include "graph/data.h"

#include "graph/memory.h"
#include "pjrt/client.h"

namespace torch_tpu::graph {

Data::~Data() { DropBuffer(); }

void Data::SetBuffer(pjrt::Buffer buffer) {
  buffer_ = std::move(buffer);
  BufferBytes(device_).Add(type_->bytes());
}

void Data::DropBuffer() {
  if (buffer_) BufferBytes(device_).Subtract(type_->bytes());
  buffer_.reset();
}

DataRef Upload(int device, const Type& type, const void* host) {
  RequireMemory(device, type.bytes());
  auto data = c10::make_intrusive<Data>(device, std::make_shared<Type>(type));
  const pjrt::Client& client = pjrt::client();
  data->SetBuffer(client.Upload(client.devices().at(device), type, host));
  return data;
}

}  // namespace torch_tpu::graph
