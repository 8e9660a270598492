#include "tape/scalars.h"

namespace torch_tpu::tape {

DataRef RuntimeScalars::Get(const ElementBytes& bytes, DType dtype) {
  Hash key = Hash().Add(static_cast<uint64_t>(dtype)).Add({bytes.data(), bytes.size()});
  DataRef& data = uploaded_[key];
  if (!data) {
    data = upload_({{}, dtype}, bytes.data(), nullptr);
    data->on_host.scalar = bytes;
    data->on_host.value = HostValue::OfUpload(data->type(), bytes.data());
  }
  return data;
}

}  // namespace torch_tpu::tape
