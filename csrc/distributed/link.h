#pragma once

#include "distributed/hosts.h"
#include "vote/delegate.h"

namespace torch_tpu::distributed {

// Connects the ranks of a job to their arbiter, which runs on threads of rank 0. Every rank must
// call it. The messages travel over the group's Gloo.
vote::DelegateRef ConnectToArbiter(const Hosts& hosts, c10::DeviceIndex device);

bool HasArbiters();
// For the end of the process. Tells the arbiters that this process's ranks leave, and why.
void LeaveArbiters(const std::string& cause);
// The other ranks may still have collectives among themselves, so the process that has the arbiter
// waits for them to leave.
void AwaitOtherRanks();

}  // namespace torch_tpu::distributed
