// Every event that can cut a tape, and what the cut then does. A new reason is one enumerator here
// and one row in cut_reason.cc.
#pragma once

#include "tape/runner.h"

namespace torch_tpu::tape {

enum class CutReason : uint8_t {
  // The host needs results.
  kRead,
  kCopy,
  kSave,
  kSynchronize,
  kQuery,
  kEvent,
  kTimedEvent,
  kFault,
  kExit,
  // A part of a step begins or ends.
  kBackwardEnds,
  kOptimizerSteps,
  // Makes the cuts that have been put off to join a step into one program.
  kStepMayFail,
  kGraphBegins,
  kGraphEnds,
  kForwardGraphEnds,
  kBackwardGraphBegins,
  kReplay,
  kTransfer,
  kHostsMeet,
  kPeersWait,
  kGroupEnds,
  kBarrier,
  kMarkStep,
  kLongList,
  // The tape itself has grown, or holds memory.
  kBlock,
  kLoop,
  kLength,
  kUploads,
  kOutOfMemory,
  kEmptyCache,
  // Other threads.
  kOtherThread,
  kThreadEnded,
  // Modes and tools.
  kPerOp,
  kBlocking,
  kSetting,
  kPlan,
};

struct CutEvent {
  CutEvent(CutReason reason, uint64_t graph = 0)  // NOLINT(google-explicit-constructor)
      : reason(reason), graph(graph) {}

  CutReason reason;
  // Pairs the forward and backward passes of one compiled graph.
  uint64_t graph;
};

struct CutRule {
  enum class Tapes : uint8_t { kOwn, kAll };

  // What `torch.tpu.explain` prints.
  const char* description;
  // How far the work has to come before the thread that reported the event goes on.
  Progress progress = Progress::kUnderway;
  Tapes tapes = Tapes::kOwn;
  Discarded discarded = Discarded::kSkipped;
};

CutRule RuleOf(CutReason reason);

}  // namespace torch_tpu::tape
