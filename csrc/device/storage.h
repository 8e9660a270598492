#pragma once

#include "hlo/instruction.h"
#include "tape/tape.h"

namespace torch_tpu::device {

// What stands behind a PyTorch storage. A write replaces `data`, under the device's lock.
struct Storage {
  // Null until the first write.
  tape::DataRef data;
  // Where the storage was first written. Once that op has left the tape, offsets into the storage
  // are runtime scalars.
  tape::Position birth;
  // Within a plan: the data that the storage had before, and gets back afterwards.
  tape::DataRef unplanned;

  // A placeholder, which exists only while an op is being lowered, has this instead of data.
  std::unique_ptr<hlo::Value> traced;
};

}  // namespace torch_tpu::device
