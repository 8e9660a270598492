#pragma once

#include <map>
#include <set>

#include "execute/flush.h"

namespace torch_tpu::execute {

// Holds the flushes of one device that are not done, and moves them on. A flush starts after the
// earlier ones of its thread, and after those that compute its inputs. Any other flush may overtake
// it, so one thread's compilation does not stop another thread.
//
// The thread that waits for a flush does that flush's work, so the usual launch involves no other
// thread. It releases the device's lock while it compiles or waits.
class Scheduler {
 public:
  Scheduler(Shared& shared, DeviceMutex& mutex) : shared_(shared), mutex_(mutex) {}

  void Submit(Recording recording, Discarded discarded);
  void Await(const Work& work, Progress progress);
  // Advances the work as far as it goes without waiting, and returns whether it has finished.
  bool Poll(const Work& work);
  // For the background thread: advances the flushes whose threads are not waiting for the device
  // themselves. Returns whether any such flush is left.
  bool AdvanceUnattended();

  bool IsEmpty() const { return entries_.empty(); }
  bool Has(const Work& work) const { return Count(work) > 0; }
  bool AwaitsOutcome(const Work& work) const;

 private:
  struct Entry {
    std::unique_ptr<Flush> flush;
    ThreadId thread;
    // The tickets of the flushes that have to be done before this one starts.
    std::set<Ticket> after;
    Obstacle obstacle = Obstacle::kNone;
  };

  size_t Count(const Work& work) const;
  // Both overloads return a flush whose obstacle is in the way, or null if the work has been
  // launched.
  Entry* Advance(const Work& work);
  Entry* Advance(Ticket ticket);
  bool HasReached(const Work& work, Progress progress) const;
  // Starts the compilations of the flushes that are waiting for this one.
  void CompileBehind(Ticket ticket);
  void Compile(CompilationRef compilation);

  Shared& shared_;
  DeviceMutex& mutex_;
  std::map<Ticket, Entry> entries_;
  std::multiset<ThreadId> waiting_threads_;
};

}  // namespace torch_tpu::execute
