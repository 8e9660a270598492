#pragma once

#include <ATen/core/Generator.h>
#include <c10/core/Storage.h>

#include "tape/recording.h"

namespace torch_tpu::device {

// What a capture leaves behind, and each replay follows. Its arrays are known by their numbers.
struct Script {
  // An array that a replay takes from a storage.
  struct Input {
    int number;
    c10::Storage storage;
    Type type;
  };
  // The seed and the offsets that a replay takes from one generator.
  struct Stream {
    at::Generator generator;
    int64_t draws;
    int seed;
    // The number of each offset, and its distance from the generator's offset at the replay.
    std::vector<std::pair<int, int64_t>> offsets;
  };
  struct Result {
    int number;
    // It has expired if the result only passes to a later section.
    c10::weak_intrusive_ptr<c10::StorageImpl> storage;
    // Whether the result updates what the storage held, so that a fault can leave it undone.
    bool is_update = false;
  };
  // Ops that run as one kernel. A new section begins where an eager step's program would have to.
  struct Section {
    tape::KernelRef kernel;
    tape::Phase phase;
    bool trains;
    std::vector<int> operands;
    std::vector<Result> results;
    // The arrays that no later section needs.
    std::vector<int> finished;
  };

  int array_count = 0;
  std::vector<Input> inputs;
  // Python's numbers, as they were at the capture.
  std::vector<std::pair<int, tape::DataRef>> scalars;
  std::vector<Stream> streams;
  std::vector<Section> sections;
};

}  // namespace torch_tpu::device
