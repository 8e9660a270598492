#pragma once

#include "tape/recording.h"

namespace torch_tpu::tape {

// How many tickets `Unfuse` may need. They are the ones just before the recording's own.
int TicketsToUnfuse(const Recording& recording);

// Divides a recording, so that each collective is a recording of its own. So are the ops that
// finish an asynchronous collective, such as the copy of its result.
std::vector<Recording> Unfuse(const Recording& recording);

// Whether such a recording need not keep its place among the others of its thread. It then holds up
// only those that read its results.
bool IsDetached(const Recording& recording);

}  // namespace torch_tpu::tape
