#pragma once

#include "tape/blocks.h"
#include "tape/recording.h"

namespace torch_tpu::tape {

// A loop may run the same weights on other shapes in every round, and read no value in between, as
// one does that appends a token to its input. No two of its rounds are equal until they are padded.
//
// Divides these ops into such rounds and what lies between them. `items` are the whole recording's.
std::vector<Segment> FindChangingRounds(const Recording& recording, const std::vector<Item>& items,
                                        int begin, int end);

}  // namespace torch_tpu::tape
