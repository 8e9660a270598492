#pragma once

#include "base/bell.h"
#include "execute/gates.h"
#include "execute/outcomes.h"
#include "execute/partitioner.h"
#include "execute/program_cache.h"
#include "execute/queue.h"
#include "padding_policy/padder.h"
#include "padding_policy/splitter.h"

namespace torch_tpu::execute {

// What all flushes of one device share.
struct Shared {
  Faults& faults;
  DeviceMemory& memory;
  Queue& queue;
  Background& background;
  Uploader upload;
  RuntimeScalars scalars{upload};
  Gates gates{scalars};
  padding_policy::Padder padder{scalars, upload};
  padding_policy::Splitter splitter;
  Partitioner partitioner;
  ProgramCache programs{memory};
  // How many flushes have begun and not ended.
  int running_flushes = 0;
  // Rings when a task that waits for other ranks may be able to go on.
  Bell bell;

  std::function<void()> NewsBell() {
    return [this] {
      bell.Ring();
      background.NoteProgress();
    };
  }
};

// One flush's recording, and what the flush knows about its values.
struct FlushValues {
  FlushValues(Recording cut, Faults& faults)
      : recording(std::move(cut)), liveness(recording), outcomes(recording, liveness, faults) {}

  Data& operator[](int slot) const { return *recording.slots[slot]; }

  Recording recording;
  Liveness liveness;
  Outcomes outcomes;
  // How many executions the queue had launched when the flush was first ready to launch one.
  std::optional<int64_t> earlier_executions;
};

// What keeps a flush from going on. A flush never waits: it returns this, and is called again.
enum class Obstacle : uint8_t {
  kNone,
  // Somebody has to run the flush's compilation.
  kCompiler,
  // An execution has to end first.
  kDevice,
  // An execution has to end first, but the flush's program is ready and its thread may go on.
  kHeld,
  // The other ranks have to answer first. The thread may go on.
  kPeers,
  // The flush's collectives have to run on their own, so other tasks take its place.
  kDisagreement,
};

}  // namespace torch_tpu::execute
