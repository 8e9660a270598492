#pragma once

#include "tape/liveness.h"

namespace torch_tpu::graph {

// What a cut does with work whose results have all been deleted.
enum class Discarded : uint8_t {
  kSkipped,
  // For a cut in the middle of a loop: the work runs if the loop does nothing else.
  kRunIfAlone,
  kRun,
};

// A loop that times an op throws its results away, and would measure nothing if dead ops never ran.
// Returns the nodes that end the rounds of such a loop: the recording's last op, and the earlier
// calls of that op, wherever nothing uses their results.
std::vector<int> FindDiscardedRounds(const Recording& recording, const Liveness& liveness,
                                     Discarded discarded);

}  // namespace torch_tpu::graph
