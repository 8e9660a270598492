#pragma once

#include <list>

#include "tape/cut_policy.h"
#include "tape/host_checks.h"
#include "tape/tape.h"

namespace torch_tpu::tape {

// The place in a device's work at which an event was recorded.
struct Mark {
  Position position;
  // The last of the work before the mark. It is unknown while some of that work is on the tape.
  std::optional<Ticket> ticket;
};

// Holds the tapes of one device, and is the only place that cuts them. Each thread has its own
// tape, so one thread's programs do not depend on what other threads do meanwhile.
//
// Call every method with the device's lock held. Those that cut may release the lock, but `Append`
// never does.
class Recorder {
 public:
  explicit Recorder(Runner& runner) : runner_(&runner) {}

  Runner& runner() const { return *runner_; }
  void SetRunner(Runner& runner) { runner_ = &runner; }

  const Tape& OwnTape() { return LaneOf(CurrentThread()).tape; }
  bool HasChecksOnDevice() const;

  // Returns the op's results, valid until the next call. Throws, and records nothing, if the host
  // can tell that one of the kernel's checks fails.
  std::span<Data* const> Append(const Op& op);
  // Call it once the op's results are in their storages. It makes the cuts that the op has earned.
  void FinishOp();

  void Report(const CutEvent& event, ThreadId thread = CurrentThread());
  void ReportUpload(const Type& type);
  // Cuts only if the array is still on a tape. Of another thread's tape, it takes only the ops up
  // to the one that computes the array.
  void Need(const Data& data, CutReason reason);

  // Call it now and then while another rank is waiting. It cuts the tapes with collectives whose
  // threads have stopped recording, because they may be waiting for that rank.
  void CutIdleCollectives();
  bool HasCollectives() const;

  std::shared_ptr<Mark> NewMark();
  // Cuts at the mark if ops before it are still on a tape. Returns the work before the mark.
  Work WorkBefore(const Mark& mark, CutReason reason);

 private:
  // What the recorder keeps for each thread.
  struct Lane {
    Tape tape;
    CutPolicy policy;
    // The marks whose tickets are unknown.
    std::vector<std::weak_ptr<Mark>> marks;
    // Expires when the thread ends.
    std::weak_ptr<const void> thread_life;
    // Where the tape ended when it was last seen to have grown, and when that was.
    uint64_t seen_end = 0;
    Clock::time_point seen_at;
  };

  std::span<const DataRef> AppendPart(Op op);
  Lane* FindLane(ThreadId thread);
  Lane& LaneOf(ThreadId thread);
  void RemoveLanesOfEndedThreads();
  // Hands the lane's first `count` ops to the runner.
  void Submit(Lane& lane, int count, CutReason reason);
  void Cut(Lane& lane, int count, CutReason reason);

  Runner* runner_;
  std::list<Lane> lanes_;
  // The lane of the op between `Append` and `FinishOp`.
  Lane* latest_lane_ = nullptr;
  std::vector<Data*> latest_results_;
  HostChecks host_checks_;
  // Whether ops of other threads were submitted, and have yet to be set going.
  bool has_cut_others_ = false;
};

}  // namespace torch_tpu::tape
