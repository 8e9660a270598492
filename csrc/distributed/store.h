#pragma once

#include <torch/csrc/distributed/c10d/Store.hpp>

namespace torch_tpu::distributed {

using StoreRef = c10::intrusive_ptr<c10d::Store>;

// Every rank calls this, and gets the same part of `store`, in which no earlier job has left keys.
// torchrun's store outlives a restart, and its count of restarts can differ between hosts.
StoreRef UnusedPart(const StoreRef& store, int rank, int ranks, std::chrono::milliseconds timeout);

}  // namespace torch_tpu::distributed
