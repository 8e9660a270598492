#include "tape/cut_reason.h"

namespace torch_tpu::tape {

CutRule RuleOf(CutReason reason) {
  using enum CutReason;
  using enum CutRule::Tapes;
  using enum Discarded;
  using enum Progress;
  // clang-format off
  switch (reason) {
    case kRead:           return {"a value is read"};
    case kCopy:           return {"a non-blocking copy begins", kQueued};
    case kSave:           return {"tensors are about to be saved"};
    case kSynchronize:    return {"the device is synchronized", kFinished, kAll, kRun};
    case kQuery:          return {"a stream or an event is queried", kQueued};
    case kEvent:          return {"an event is synchronized", kQueued, kOwn, kRun};
    case kTimedEvent:     return {"a timed event is recorded", kQueued, kOwn, kRun};
    case kFault:          return {"an error is about to be raised", kFinished, kAll};
    case kExit:           return {"the process ends", kLaunched, kAll};

    case kBackwardEnds:   return {"a backward pass ends"};
    case kOptimizerSteps: return {"an optimizer steps"};
    case kStepMayFail:    return {"the gradients have to be checked before the optimizer uses them"};
    case kGraphBegins:
    case kGraphEnds:
    case kForwardGraphEnds:
    case kBackwardGraphBegins:
                          return {"a compiled graph runs"};
    case kReplay:         return {"a captured graph is replayed"};
    case kTransfer:       return {"a send or a receive begins", kQueued};
    case kHostsMeet:      return {"the ranks meet on their hosts", kQueued};
    case kPeersWait:      return {"another rank is waiting for a collective", kQueued};
    case kGroupEnds:      return {"a process group is destroyed", kQueued, kAll};
    case kBarrier:        return {"the ranks wait at a barrier", kFinished};
    case kMarkStep:       return {"the script calls sync or mark_step"};
    case kLongList:       return {"the results of many programs are joined"};

    case kBlock:          return {"a repeated block of ops ends", kQueued, kOwn, kRunIfAlone};
    case kLoop:           return {"a long loop begins its next round", kUnderway, kOwn, kRunIfAlone};
    case kLength:         return {"many ops have piled up", kUnderway, kOwn, kRunIfAlone};
    case kUploads:        return {"many uploads have piled up", kUnderway, kOwn, kRunIfAlone};
    case kOutOfMemory:    return {"an upload needs memory", kFinished, kAll};
    case kEmptyCache:     return {"the cache is emptied", kLaunched, kAll};

    case kOtherThread:    return {"another thread needs a result", kQueued};
    case kThreadEnded:    return {"a thread has ended", kQueued};

    case kPerOp:          return {"TORCH_TPU_MODE is per_op"};
    case kBlocking:       return {"TORCH_TPU_MODE is blocking", kFinished};
    case kSetting:        return {"a setting changes", kLaunched, kAll};
    case kPlan:           return {"a plan begins, ends or ends its set-up", kFinished, kAll};
  }
  // clang-format on
  TORCH_INTERNAL_ASSERT(false, "an unknown reason to cut");
}

}  // namespace torch_tpu::tape
