#include "execute/uploads.h"

#include <cstring>

#include "pjrt/client.h"
#include "sharding/defaults.h"

namespace torch_tpu::execute {
namespace {

constexpr int64_t kMostBytesOfOneCopy = int64_t{32} << 20;
constexpr int64_t kMostBytesOfAllCopies = int64_t{64} << 20;
// A small array counts as this much, which also limits how many copies there are.
constexpr int64_t kLeastBytesOfOneCopy = int64_t{16} << 10;
// For fewer bytes, copying them twice is quicker than a transfer that outlasts its call.
constexpr int64_t kLeastAsynchronousBytes = int64_t{256} << 10;

}  // namespace

DataRef Uploads::Upload(const Type& type, const Sharding& sharding, const HostArray& host) {
  DataRef data = Data::New(type);
  data->SetSharding(sharding);
  if (type.bytes() > kMostBytesOfOneCopy) {
    std::optional<pjrt::Event> done;
    mutex_.Released([&] { done = Fill(*data, host.data, /*is_lasting=*/host.owner != nullptr); });
    if (done) transfers_.AddUpload(*done, host, type.bytes());
    return data;
  }

  std::shared_ptr<char[]> bytes;
  mutex_.Released([&] {
    bytes.reset(new char[type.bytes()]);
    std::copy_n(static_cast<const char*>(host.data), type.bytes(), bytes.get());
    bool is_large = type.bytes() >= kLeastAsynchronousBytes;
    std::optional<pjrt::Event> done = Fill(*data, bytes.get(), is_large);
    if (done && !done->TryOnReady([bytes] {})) done->AwaitToTheEnd();
  });
  Keep(*data, std::move(bytes));
  return data;
}

DataRef Uploads::UploadPadded(const Type& type, const void* host, const PaddingRef& padding) {
  DataRef data = Data::New(type);
  data->SetPadding(padding);
  data->SetSharding(sharding::DefaultFor(data->buffer_type().shape));
  std::vector<char> padded(padding ? padding->buffer_type.bytes() : 0);
  if (padding) padding::PadOnHost(*padding, host, padded.data());
  Fill(*data, padding ? padded.data() : host, /*is_lasting=*/false);
  return data;
}

std::optional<pjrt::Event> Uploads::Fill(Data& data, const void* host, bool is_lasting) {
  const Type& type = data.buffer_type();
  memory_.Require(data.held_bytes());
  try {
    auto [buffer, done] =
        pjrt::client().Upload(memory_.chips(), type, data.sharding(), host, is_lasting);
    memory_.Attach(data, std::move(buffer));
    return is_lasting ? std::optional(done) : std::nullopt;
  } catch (const c10::OutOfMemoryError& error) {
    memory_.ThrowOutOfMemory(data.held_bytes(), error.msg());
  }
}

void Uploads::Keep(Data& data, std::shared_ptr<const char[]> bytes) {
  data.on_host.copy = std::make_shared<HostCopy>(std::move(bytes));
  copies_.emplace_back(data.on_host.copy, std::max(data.type().bytes(), kLeastBytesOfOneCopy));
  copied_bytes_ += copies_.back().second;
  for (; copied_bytes_ > kMostBytesOfAllCopies; copies_.pop_front()) {
    if (std::shared_ptr<HostCopy> oldest = copies_.front().first.lock()) *oldest = {};
    copied_bytes_ -= copies_.front().second;
  }
}

}  // namespace torch_tpu::execute
