#pragma once

#include <torch/csrc/distributed/c10d/Store.hpp>

namespace torch_tpu::distributed {

using StoreRef = c10::intrusive_ptr<c10d::Store>;

// Returns `store` under a fresh prefix, which holds no keys from an earlier attempt. Every rank
// must call this, and all get the same prefix. torchrun's store outlives a restart, and its restart
// count cannot serve as the prefix, because the count can differ between hosts.
StoreRef FreshPrefixStore(const StoreRef& store, int rank, int ranks,
                          std::chrono::milliseconds timeout);

}  // namespace torch_tpu::distributed
