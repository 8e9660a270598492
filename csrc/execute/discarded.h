#pragma once

#include "execute/program.h"
#include "tape/liveness.h"
#include "tape/runner.h"

namespace torch_tpu::execute {

// A loop that times an op throws its results away, and would measure nothing if dead ops never ran.
// Returns the nodes that end the rounds of such a loop: the recording's last op, and the earlier
// calls of that op, wherever nothing uses their results.
std::vector<int> FindDiscardedRounds(const Recording& recording, const Liveness& liveness,
                                     Discarded discarded);

}  // namespace torch_tpu::execute
