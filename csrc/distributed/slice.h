#pragma once

#include "base/type.h"
#include "distributed/job.h"

namespace torch_tpu::distributed {

// Returns the items of a variable that holds a list such as "0,1,2".
std::vector<std::string> ListIn(const char* variable);

// Returns how many devices the job's slice has along x, y and z, and within a chip if that has two.
Dims SliceBounds(const Job& job);

}  // namespace torch_tpu::distributed
