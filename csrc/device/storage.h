#pragma once

#include "hlo/instruction.h"
#include "tape/tape.h"

namespace torch_tpu::device {

// What stands behind a PyTorch storage. A write replaces `data`, under the device's lock.
struct Storage {
  void Write(tape::DataRef value) {
    if (IsOnMesh()) value->storage_sharding = SetShape(value->type().shape);
    data = std::move(value);
  }
  // Returns `sharding`, which begins anew if it was for another shape.
  const std::shared_ptr<tape::StorageSharding>& SetShape(const Dims& shape) {
    if (!sharding || sharding->shape != shape)
      sharding = std::make_shared<tape::StorageSharding>(shape);
    return sharding;
  }

  // Null until the first write.
  tape::DataRef data;
  // Where the storage was first written. Once that op has left the tape, offsets into the storage
  // are runtime scalars.
  tape::Position birth;
  // Null without a mesh.
  std::shared_ptr<tape::StorageSharding> sharding;
  // Within a plan: the data that the storage had before, and gets back afterwards.
  tape::DataRef unplanned;

  // A placeholder, which exists only while an op is being lowered, has this instead of data.
  std::unique_ptr<hlo::Value> traced;
};

}  // namespace torch_tpu::device
