#pragma once

#include "tape/collective_call.h"

namespace torch_tpu::dispatch {

// What torch.distributed wants the calling thread's next ops to be recorded with.
struct CollectiveMarks {
  // The next op takes this.
  tape::CollectiveRef call;
  // The ops finish an asynchronous collective.
  bool are_detached = false;
};

inline CollectiveMarks& CurrentCollectiveMarks() {
  thread_local CollectiveMarks marks;
  return marks;
}

}  // namespace torch_tpu::dispatch
