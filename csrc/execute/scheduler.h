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
    std::unique_ptr<Task> task;
    // A detached task has no thread: it keeps no order, and the background thread attends to it.
    ThreadId thread;
    // The tickets of other threads' tasks that compute this one's inputs.
    std::set<Ticket> after;
    Obstacle obstacle = Obstacle::kNone;
  };

  void Add(Ticket ticket, std::unique_ptr<Task> task, ThreadId thread);
  void FindProducers(Entry& entry);
  void Remove(Ticket ticket);
  // Submits the recording in parts, so that each collective is a program of its own.
  void SubmitUnfused(Recording recording);
  void Unfuse(Ticket ticket);
  void AwaitPeers(int64_t rings);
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
  // The tickets of each thread that has any.
  std::map<ThreadId, std::set<Ticket>> tickets_;
  std::multiset<ThreadId> waiting_threads_;
  int peer_waiters_ = 0;
};

}  // namespace torch_tpu::execute
