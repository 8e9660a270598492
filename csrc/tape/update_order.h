#pragma once

#include "tape/recording.h"

namespace torch_tpu::tape {

// An optimizer's foreach ops go over all parameters once for each term of its formula. Divided in
// that order, every term would be a pass through memory. So this reorders the optimizer's ops at
// the end of the recording, to finish one parameter before it begins the next.
//
// The ops that make the optimizer's initial state move to the front of the recording, and their
// number is returned. Without them, the first step is the same program as the later steps.
int OrderUpdatesByParameter(Recording& recording);

}  // namespace torch_tpu::tape
