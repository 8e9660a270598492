#pragma once

#include "distributed/hosts.h"

namespace torch_tpu::distributed {

// Creates the torch.distributed backend "tpu_dist" for one process group.
c10::intrusive_ptr<c10d::Backend> NewBackend(const Hosts& hosts);

}  // namespace torch_tpu::distributed
