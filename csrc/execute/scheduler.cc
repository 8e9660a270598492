#include "execute/scheduler.h"

#include <algorithm>

namespace torch_tpu::execute {
namespace {

// A script that never waits still has to stop somewhere, because each recording keeps its inputs.
constexpr size_t kMostQueued = 8;

}  // namespace

void Scheduler::Submit(Recording recording, Discarded discarded) {
  Entry entry{.thread = recording.thread};
  bool others_are_pending = false;
  for (const auto& [ticket, earlier] : entries_) {
    if (earlier.thread == entry.thread) entry.after.insert(ticket);
    others_are_pending |= earlier.thread != entry.thread;
  }
  for (size_t slot = 0; others_are_pending && slot < recording.slots.size(); ++slot) {
    Ticket producer = recording.slots[slot]->ticket();
    if (entries_.contains(producer)) entry.after.insert(producer);
  }
  Ticket ticket = recording.ticket;
  entry.flush = std::make_unique<Flush>(shared_, std::move(recording), discarded);
  entries_.emplace(ticket, std::move(entry));
}

void Scheduler::Await(const Work& work, Progress progress) {
  Entry* blocked = Advance(work);
  if (HasReached(work, progress)) return;

  auto waiting = waiting_threads_.insert(CurrentThread());
  auto stop_waiting = c10::make_scope_exit([&] { waiting_threads_.erase(waiting); });
  do {
    if (blocked && blocked->obstacle == Obstacle::kCompiler) {
      Compile(blocked->flush->compilation());
    } else {
      shared_.queue.AwaitOldest();
    }
    blocked = Advance(work);
  } while (!HasReached(work, progress));
  // The wait may have freed a held program, which the background thread has left to this one.
  Advance(Work::OfThread(CurrentThread()));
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
        compilation = blocked->flush->compilation();
      }
    }
    if (!compilation) return is_any_left;
    Compile(compilation);
  }
}

bool Scheduler::AwaitsOutcome(const Work& work) const {
  return std::ranges::any_of(entries_, [&](const auto& pair) {
    const auto& [ticket, entry] = pair;
    return work.Includes(ticket, entry.thread) && entry.flush->awaits_outcome();
  });
}

size_t Scheduler::Count(const Work& work) const {
  return std::ranges::count_if(
      entries_, [&](const auto& pair) { return work.Includes(pair.first, pair.second.thread); });
}

Scheduler::Entry* Scheduler::Advance(const Work& work) {
  shared_.queue.Retire();
  Entry* blocked = nullptr;
  for (auto next = entries_.begin(); next != entries_.end();) {
    Ticket ticket = next->first;
    if (work.Includes(ticket, next->second.thread)) {
      Entry* in_the_way = Advance(ticket);
      if (!blocked) blocked = in_the_way;
    }
    next = entries_.upper_bound(ticket);
  }
  return blocked;
}

Scheduler::Entry* Scheduler::Advance(Ticket ticket) {
  auto found = entries_.find(ticket);
  if (found == entries_.end()) return nullptr;
  Entry& entry = found->second;
  for (Ticket earlier : entry.after) {
    if (Entry* blocked = Advance(earlier)) return blocked;
  }
  entry.obstacle = entry.flush->Advance();
  if (entry.obstacle == Obstacle::kCompiler) CompileBehind(ticket);
  if (entry.obstacle != Obstacle::kNone) return &entry;
  entries_.erase(found);
  return nullptr;
}

bool Scheduler::HasReached(const Work& work, Progress progress) const {
  auto is_underway = [&](const auto& pair) {
    const auto& [ticket, entry] = pair;
    return !work.Includes(ticket, entry.thread) || entry.obstacle == Obstacle::kHeld;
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
  for (auto later = entries_.upper_bound(ticket); later != entries_.end(); ++later) {
    // What a flush pads decides what the flushes after it have to pad.
    if (later->second.thread == thread && !later->second.flush->CompileWhileWaiting()) return;
  }
}

void Scheduler::Compile(CompilationRef compilation) {
  Compilation::Outcome outcome;
  mutex_.Released([&] { outcome = compilation->Run(); });
  compilation->outcome = std::move(outcome);
}

}  // namespace torch_tpu::execute
