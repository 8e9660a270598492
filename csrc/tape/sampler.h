#pragma once

#include <set>

#include "tape/recording.h"

namespace torch_tpu::tape {

// A sampler is the ops that turn a language model's scores into a token: the temperature, top-k,
// top-p, and the draw. They take as long to compile as several layers, and are the same after a
// prompt as after a token, whatever the length is. As a piece of their own, they compile once.
//
// Returns where the recording's sampler begins and ends, or nothing unless it has just one.
std::set<int> EndsOfSampler(const Recording& recording);

}  // namespace torch_tpu::tape
