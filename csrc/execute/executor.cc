#include "execute/executor.h"

namespace torch_tpu::graph {

void Executor::Run(Recording recording, Discarded discarded) {
  pending_ = std::make_unique<Flush>(state_, std::move(recording), discarded);
  Advance(Waiting::kNo);
}

void Executor::Advance(Waiting waiting) {
  if (pending_->Advance(waiting)) pending_ = nullptr;
}

}  // namespace torch_tpu::graph
