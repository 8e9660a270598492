#pragma once

#include "distributed/hosts.h"

namespace torch_tpu::distributed {

// The backend "tpu_dist" of torch.distributed.
c10::intrusive_ptr<c10d::Backend> NewBackend(Hosts hosts);

}  // namespace torch_tpu::distributed
