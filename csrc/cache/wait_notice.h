#pragma once

#include "base/interpreter.h"

namespace torch_tpu::cache {

// Tells the user that programs are compiling, once one thread has waited a few seconds for them.
// Make one for each wait. Waits that follow each other closely count as one.
class WaitNotice {
 public:
  WaitNotice();

  void Update(size_t programs_left);
  // Call it when the wait is over, however it has ended.
  void Clear();

 private:
  bool is_shown_ = false;
};

}  // namespace torch_tpu::cache
