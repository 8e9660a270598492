#pragma once

#include <atomic>
#include <cstdint>

namespace torch_tpu::tape {

// Names a thread. Unlike a std::thread::id, it is never given to a second thread.
using ThreadId = uint32_t;
// The owner of work that the backend does for itself. No program hears of that work's errors.
constexpr ThreadId kNoThread = 0;

inline ThreadId CurrentThread() {
  static std::atomic<ThreadId> latest = kNoThread;
  thread_local ThreadId id = ++latest;
  return id;
}

// Numbers the recordings, collectives and transfers in the order in which they were submitted.
using Ticket = uint64_t;
constexpr Ticket kNoTicket = 0;

inline std::atomic<Ticket> latest_ticket = kNoTicket;

// The `spare` tickets before the new one go to nobody else.
inline Ticket NewTicket(int spare = 0) { return latest_ticket += spare + 1; }

}  // namespace torch_tpu::tape
