#pragma once

#include "execute/shared.h"

namespace torch_tpu::execute {

// The work of getting one recording launched. The scheduler calls it with the device's lock held.
class Task {
 public:
  virtual ~Task() = default;

  // Goes as far as it can without waiting. The task is done when this returns no obstacle.
  virtual Obstacle Advance() = 0;
  // The compilation behind an obstacle of the kind `kCompiler`.
  virtual const CompilationRef& compilation() const = 0;
  // For a task that has to wait for another one's compilation: starts its own compilations, if it
  // is sure of its programs. Returns whether it is.
  virtual bool CompileWhileWaiting() = 0;
  // Whether faults may yet come from checks, or from a program's first run.
  virtual bool awaits_outcome() const = 0;
  virtual const Recording& recording() const = 0;
};

}  // namespace torch_tpu::execute
