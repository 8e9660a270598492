#pragma once

#include "tape/recording.h"

namespace torch_tpu::tape {

// Programs run one after another, so a collective can overlap only with the products of its own
// program. This moves the ends of the recording's pieces: a layer's gather joins the layer before
// it, and the reduction of its gradients joins the layer after it.
void MoveEndsForOverlap(Recording& recording);

}  // namespace torch_tpu::tape
