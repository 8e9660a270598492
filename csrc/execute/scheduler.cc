#include "execute/scheduler.h"

#include <algorithm>

#include "execute/lone_collective.h"
#include "tape/unfuse.h"

namespace torch_tpu::execute {
namespace {

// A script that never waits still has to stop somewhere, because each recording keeps its inputs.
constexpr size_t kMostQueued = 8;

}  // namespace

void Scheduler::Submit(Recording recording, Discarded discarded) {
  if (const char* objection =
          recording.collectives > 0 ? Proposal::FindObjection(recording) : nullptr) {
    ReportUnfused(recording, objection);
    return SubmitUnfused(std::move(recording));
  }
  auto [ticket, thread] = std::pair(recording.ticket, recording.thread);
  Add(ticket, std::make_unique<Flush>(shared_, std::move(recording), discarded), thread);
}

void Scheduler::Add(Ticket ticket, std::unique_ptr<Task> task, ThreadId thread) {
  Entry entry{std::move(task), thread};
  tickets_[thread].insert(ticket);
  FindProducers(entry);
  entries_.emplace(ticket, std::move(entry));
}

void Scheduler::FindProducers(Entry& entry) {
  if (tickets_.size() == 1 && entry.thread != kNoThread) return;
  const Recording& recording = entry.task->recording();
  for (const DataRef& data : recording.slots) {
    if (data->ticket() != recording.ticket && entries_.contains(data->ticket()))
      entry.after.insert(data->ticket());
  }
}

void Scheduler::Remove(Ticket ticket) {
  auto removed = entries_.extract(ticket);
  auto own = tickets_.find(removed.mapped().thread);
  own->second.erase(ticket);
  if (own->second.empty()) tickets_.erase(own);
  if (peer_waiters_ > 0) shared_.bell.Ring();
}

void Scheduler::SubmitUnfused(Recording recording) {
  std::vector<Recording> parts = tape::Unfuse(recording);
  // The whole recording would make all results look live.
  recording = {};
  for (Recording& part : parts) {
    auto [ticket, thread] = std::pair(part.ticket, IsDetached(part) ? kNoThread : part.thread);
    if (part.collectives > 0) {
      Add(ticket, std::make_unique<LoneCollective>(shared_, std::move(part)), thread);
    } else {
      Add(ticket, std::make_unique<Flush>(shared_, std::move(part), Discarded::kSkipped), thread);
    }
  }
  shared_.background.Wake();
}

void Scheduler::Unfuse(Ticket ticket) {
  std::vector<DataRef> live;
  Recording recording =
      std::move(static_cast<Flush&>(*entries_.at(ticket).task)).TakeRecording(live);
  Remove(ticket);
  SubmitUnfused(std::move(recording));
  for (auto later = entries_.upper_bound(ticket); later != entries_.end(); ++later) {
    FindProducers(later->second);
  }
}

void Scheduler::Await(const Work& work, Progress progress) {
  int64_t rings = shared_.bell.rings();
  Entry* blocked = Advance(work);
  if (HasReached(work, progress)) return;

  do {
    if (blocked && blocked->obstacle == Obstacle::kPeers) {
      AwaitPeers(rings);
    } else {
      auto waiting = waiting_threads_.insert(CurrentThread());
      auto stop_waiting = c10::make_scope_exit([&] { waiting_threads_.erase(waiting); });
      if (blocked && blocked->obstacle == Obstacle::kCompiler) {
        Compile(blocked->task->compilation());
      } else {
        shared_.queue.AwaitOldest();
      }
    }
    rings = shared_.bell.rings();
    blocked = Advance(work);
  } while (!HasReached(work, progress));
  // The wait may have freed a held program, which the background thread has left to this one.
  Advance(Work::OfThread(CurrentThread()));
}

// The other ranks may be waiting for any of this thread's tasks, so the background thread goes on
// with them.
void Scheduler::AwaitPeers(int64_t rings) {
  shared_.background.Wake();
  shared_.queue.CheckDeadline();
  ++peer_waiters_;
  auto stop_waiting = c10::make_scope_exit([&] { --peer_waiters_; });
  mutex_.Released([&] {
    Span span("tpu::wait for ranks");
    shared_.bell.WaitAfter(rings);
  });
}

bool Scheduler::Poll(const Work& work) {
  Advance(work);
  return HasReached(work, Progress::kFinished);
}

bool Scheduler::AdvanceUnattended() {
  for (;;) {
    std::set<ThreadId> threads;
    for (const auto& [ticket, entry] : entries_) {
      if (!waiting_threads_.contains(entry.thread)) threads.insert(entry.thread);
    }
    bool is_any_left = false;
    CompilationRef compilation;
    for (ThreadId thread : threads) {
      Entry* blocked = Advance(Work::OfThread(thread));
      is_any_left |= blocked != nullptr;
      if (blocked && blocked->obstacle == Obstacle::kCompiler) {
        compilation = blocked->task->compilation();
      }
    }
    if (!compilation) return is_any_left;
    Compile(compilation);
  }
}

bool Scheduler::AwaitsOutcome(const Work& work) const {
  return std::ranges::any_of(entries_, [&](const auto& pair) {
    const auto& [ticket, entry] = pair;
    return work.Includes(ticket, entry.thread) && entry.task->awaits_outcome();
  });
}

size_t Scheduler::Count(const Work& work) const {
  return std::ranges::count_if(
      entries_, [&](const auto& pair) { return work.Includes(pair.first, pair.second.thread); });
}

Scheduler::Entry* Scheduler::Advance(const Work& work) {
  shared_.queue.Retire();
  std::optional<Ticket> blocked;
  std::set<ThreadId> stuck;
  for (auto next = entries_.begin(); next != entries_.end();) {
    auto [ticket, thread] = std::pair(next->first, next->second.thread);
    Entry* in_the_way =
        work.Includes(ticket, thread) && !stuck.contains(thread) ? Advance(ticket) : nullptr;
    if (in_the_way && in_the_way->obstacle == Obstacle::kDisagreement) {
      Unfuse(in_the_way->task->recording().ticket);
      return Advance(work);
    }
    if (in_the_way && thread != kNoThread) stuck.insert(thread);
    // Waiting for other ranks is the last resort.
    auto is_for_peers = [&] {
      return !entries_.contains(*blocked) || entries_.at(*blocked).obstacle == Obstacle::kPeers;
    };
    if (in_the_way && (!blocked || is_for_peers())) blocked = in_the_way->task->recording().ticket;
    next = entries_.upper_bound(ticket);
  }
  if (!blocked) return nullptr;
  return entries_.contains(*blocked) ? &entries_.at(*blocked) : Advance(work);
}

Scheduler::Entry* Scheduler::Advance(Ticket ticket) {
  auto found = entries_.find(ticket);
  if (found == entries_.end()) return nullptr;
  Entry& entry = found->second;
  while (entry.thread != kNoThread && *tickets_.at(entry.thread).begin() != ticket) {
    if (Entry* blocked = Advance(*tickets_.at(entry.thread).begin())) return blocked;
  }
  for (Ticket earlier : entry.after) {
    if (Entry* blocked = Advance(earlier)) return blocked;
  }
  entry.obstacle = entry.task->Advance();
  if (entry.obstacle == Obstacle::kCompiler) CompileBehind(ticket);
  if (entry.obstacle != Obstacle::kNone) return &entry;
  Remove(ticket);
  return nullptr;
}

bool Scheduler::HasReached(const Work& work, Progress progress) const {
  auto is_underway = [&](const auto& pair) {
    const auto& [ticket, entry] = pair;
    return !work.Includes(ticket, entry.thread) || entry.obstacle == Obstacle::kHeld ||
           entry.obstacle == Obstacle::kPeers;
  };
  switch (progress) {
    case Progress::kQueued:
      return Count(work) <= kMostQueued;
    case Progress::kUnderway:
      return std::ranges::all_of(entries_, is_underway);
    case Progress::kLaunched:
      return !Has(work);
    default:
      return !Has(work) && !shared_.queue.Has(work);
  }
}

void Scheduler::CompileBehind(Ticket ticket) {
  ThreadId thread = entries_.at(ticket).thread;
  if (thread == kNoThread) return;
  for (auto later = entries_.upper_bound(ticket); later != entries_.end(); ++later) {
    // What a flush pads decides what the flushes after it have to pad.
    if (later->second.thread == thread && !later->second.task->CompileWhileWaiting()) return;
  }
}

void Scheduler::Compile(CompilationRef compilation) {
  Compilation::Outcome outcome;
  mutex_.Released([&] { outcome = compilation->Run(); });
  compilation->outcome = std::move(outcome);
}

}  // namespace torch_tpu::execute
