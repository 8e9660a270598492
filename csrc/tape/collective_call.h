#pragma once

#include "hlo/collective.h"
#include "tape/fault.h"
#include "vote/delegate.h"

namespace torch_tpu::tape {

// What the node of a collective has beyond its kernel, which takes one whole array and returns a
// vector.
struct CollectiveCall {
  vote::DelegateRef delegate;
  vote::Calls place;
  // Such as "all_reduce on 6 elements of Float by sum (shape [2, 3])".
  std::string description;
  std::chrono::milliseconds timeout;
  hlo::Collective collective;

  // Whether the kernel's replica groups hold for all ranks. If not, the call has to run on its own.
  bool can_fuse = false;
  // The script goes on with other work until it waits for the call.
  bool is_async = false;
  std::atomic<bool> is_awaited = false;

  // The device's lock guards the rest. The ticket is that of the work that makes the call, once the
  // call has left the tape.
  ThreadId thread = CurrentThread();
  Ticket ticket = kNoTicket;
  FaultRef fault;
};
using CollectiveRef = std::shared_ptr<CollectiveCall>;

}  // namespace torch_tpu::tape
