#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include "base/type.h"

namespace torch_tpu::distributed {

// The processes of a group, as they reach each other without any device: through Gloo and a store.
struct Hosts {
  // Returns once every rank has called it with the same `call`, and gives them the greatest of
  // their numbers. A device would hang on an absent rank or a mismatch, where this throws.
  int64_t Rendezvous(const std::string& call, int64_t number = 0) const;
  // The same between this rank and one other.
  void RendezvousWith(const std::string& call, int peer) const;

  // Waits for Gloo's work, and names `call` in its errors.
  void Await(const std::string& call,
             const std::function<c10::intrusive_ptr<c10d::Work>()>& start) const;

  // What a rank tells all others, once.
  void Publish(const std::string& topic, const std::string& value) const;
  std::string Lookup(const std::string& topic, int of_rank) const;

  int rank() const { return gloo->getRank(); }
  int size() const { return gloo->getSize(); }
  // In a plan, only this rank exists, and the others are taken to do just as it does.
  bool AreSimulated() const { return !store; }

  c10::intrusive_ptr<c10d::Backend> gloo;
  c10::intrusive_ptr<c10d::Store> store;
  std::chrono::milliseconds timeout;
};

// Gloo's tags below this one are for meetings.
constexpr int kFirstFreeTag = 2;

}  // namespace torch_tpu::distributed
