#pragma once

#include "distributed/hosts.h"

namespace torch_tpu::distributed {

// Creates the torch.distributed backend "tpu_dist" for one process group. `job` is the backend of
// the default group, or null if this is that group. `ranks` are the members' ranks in that group.
c10::intrusive_ptr<c10d::Backend> NewBackend(const Hosts& hosts, const c10d::Backend* job = nullptr,
                                             const Dims& ranks = {});

// For the end of the process. Unless `error` says what has ended it, this first finishes the calls
// that other ranks may be waiting for.
void LeaveJobs(const std::string& error);

}  // namespace torch_tpu::distributed
