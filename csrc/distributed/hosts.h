#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include "base/type.h"

namespace torch_tpu::distributed {

// The processes of a group, and their means to communicate without a device: Gloo and a store.
struct Hosts {
  // Blocks until every rank has called it, and returns the greatest `number` that any rank passed.
  // Throws if a rank is absent or passed a different `call`. A collective on the device would hang
  // in those cases.
  int64_t Rendezvous(const std::string& call, int64_t number = 0) const;
  // Like Rendezvous, but only between this rank and `peer`.
  void RendezvousWith(const std::string& call, int peer) const;

  // Calls `start` and waits for the Gloo work that it returns. Errors mention `call`.
  void Await(const std::string& call,
             const std::function<c10::intrusive_ptr<c10d::Work>()>& start) const;

  // Publishes this rank's value for `topic`, which other ranks read with Lookup. Call it once per
  // topic.
  void Publish(const std::string& topic, const std::string& value) const;
  std::string Lookup(const std::string& topic, int of_rank) const;

  int rank() const { return gloo->getRank(); }
  int size() const { return gloo->getSize(); }
  // True in a plan, where only this rank runs, and the others are assumed to do just as it does.
  bool AreSimulated() const { return !store; }

  c10::intrusive_ptr<c10d::Backend> gloo;
  c10::intrusive_ptr<c10d::Store> store;
  std::chrono::milliseconds timeout;
};

// Gloo's tags below this one are reserved for rendezvous.
constexpr int kFirstFreeTag = 2;

}  // namespace torch_tpu::distributed
