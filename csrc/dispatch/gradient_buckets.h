// DDP writes each gradient into a part of a flat bucket, and then reduces the bucket. Each of those
// writes would be an update of the whole array. These functions concatenate the parts instead, as
// a program written by hand would, so that nothing needs the updates and they never run.
#pragma once

#include "trace/call.h"

namespace torch_tpu::dispatch {

// Until a process group calls this, no tensor is taken for a bucket.
void ExpectGradientBuckets();

// If the call fills a part of a bucket, records it so that the part is an array of its own too.
// Otherwise returns false.
bool RecordIntoGradientBucket(const trace::Call& call);

// Makes the tensor the concatenation of its parts, if all of them are still on this thread's tape.
void JoinGradientBucket(const at::Tensor& bucket);

}  // namespace torch_tpu::dispatch
