#pragma once

#include <map>

#include "padding_policy/padder.h"

namespace torch_tpu::padding_policy {

// Gives a recording's inputs the padding that its ops expect. A program could do that itself, but
// would then have the input's exact shape in its text, and compile for every shape.
//
// An array that the host knows, such as a recent upload, is uploaded with the padding. Any other is
// padded by a small program, which compiles for each shape but does so quickly. Nothing is
// downloaded.
class InputPadding {
 public:
  InputPadding(Padder& padder, const Recording& recording, const Liveness& liveness,
               const Choice& choice);

  // Returns the ops of the small program, which may be none. Run them before calling `Apply`.
  Recording TakeOps() { return std::move(ops_); }
  // Makes the recording read the copies. With `may_replace`, an input that has been cropped keeps
  // its exact buffer for good.
  void Apply(Recording& recording, bool may_replace) const;

 private:
  Recording ops_;
  // By the slot of an input: its copy with the expected padding.
  std::map<int, DataRef> copies_;
};

}  // namespace torch_tpu::padding_policy
