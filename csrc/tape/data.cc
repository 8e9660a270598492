#include "tape/data.h"

namespace torch_tpu::tape {

CountedBuffer::CountedBuffer(pjrt::Buffer buffer, Gauge& gauge, int64_t bytes)
    : buffer_(std::move(buffer)), gauge_(gauge), bytes_(bytes) {
  gauge_.Add(bytes_);
}

CountedBuffer::~CountedBuffer() { gauge_.Subtract(bytes_); }

const pjrt::Buffer* Data::buffer() const {
  const auto* resident = As<Resident>();
  return resident ? &resident->buffer->get() : nullptr;
}

void Data::DropBuffer() {
  if (As<Resident>()) state_ = Unwritten();
}

bool Data::SharesBuffer() const {
  const auto* resident = As<Resident>();
  return resident && resident->buffer.use_count() > 1;
}

void Data::ShareContents(const Data& other) {
  state_ = other.state_;
  padding_ = other.padding_;
  sharding_ = other.sharding_;
}

void Data::Lose(FaultRef fault) {
  state_ = Lost{std::move(fault)};
  skipped_by_ = nullptr;
  on_host.value = nullptr;
  on_host.copy = nullptr;
}

void Data::MarkSkipped(FaultRef fault) {
  if (is_lost()) state_ = Unwritten();
  skipped_by_ = std::move(fault);
  on_host.value = nullptr;
  on_host.copy = nullptr;
}

FaultRef Data::FaultFor(ThreadId thread) const {
  if (const auto* lost = As<Lost>()) return lost->fault;
  bool is_blocked = skipped_by_ && !skipped_by_->is_reported && skipped_by_->thread == thread;
  return is_blocked ? skipped_by_ : nullptr;
}

void Data::release_resources() {
  state_ = Unwritten();
  on_host = {};
}

}  // namespace torch_tpu::tape
