#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include "base/type.h"

namespace torch_tpu::distributed {

using WorkRef = c10::intrusive_ptr<c10d::Work>;

// The processes of a group, and their means to communicate without a device: Gloo and a store.
// Copies share one timeout, and are aborted together.
class Hosts {
 public:
  // Simulated hosts have no store.
  Hosts(c10::intrusive_ptr<c10d::Backend> gloo, c10::intrusive_ptr<c10d::Store> store,
        std::chrono::milliseconds timeout);

  // Blocks until every rank has called it, and returns the greatest `number` that any rank passed.
  // Throws if a rank is absent or passed a different `call`. A collective on the device would hang
  // in those cases.
  int64_t Rendezvous(const std::string& call, int64_t number = 0) const;
  // Has each rendezvous begin with this function.
  void MeetFirst(std::function<void(const std::string& call)> meet) const;
  // A barrier at which rank 0 throws the list of all ranks that have not come within `patience`.
  void RollCall(std::chrono::milliseconds patience) const;

  // Calls `start`, waits for the Gloo work that it returns, and returns that work. Errors mention
  // `call`.
  WorkRef Await(const std::string& call, const std::function<WorkRef()>& start) const;
  // Makes every thread throw that waits for another rank, now or later.
  void Abort() const;
  void RequireNotAborted() const;

  // Publishes this rank's value for `topic`, which other ranks read with Lookup. Call it once per
  // topic.
  void Publish(const std::string& topic, const std::string& value) const;
  std::string Lookup(const std::string& topic, int of_rank) const;
  // Returns a name for each rank's process, which starts with the name of its host and a colon.
  std::vector<std::string> Processes() const;

  std::chrono::milliseconds timeout() const;
  void SetTimeout(std::chrono::milliseconds timeout) const;

  int rank() const { return gloo->getRank(); }
  int size() const { return gloo->getSize(); }
  // True in a plan, where only this rank runs, and the others are assumed to do just as it does.
  bool AreSimulated() const { return !store; }

  c10::intrusive_ptr<c10d::Backend> gloo;
  c10::intrusive_ptr<c10d::Store> store;

 private:
  struct State;

  void WaitUnlessAborted(const WorkRef& work, std::chrono::milliseconds timeout) const;

  std::shared_ptr<State> state_;
};

// Gloo's tags below this one are reserved for Hosts.
constexpr int kFirstFreeTag = 4;
constexpr int kArbiterTag = 1;

// For work that needs other ranks, and so throws if one is late or has died.
bool Succeeds(const std::function<void()>& work);

std::string HostName();

}  // namespace torch_tpu::distributed
