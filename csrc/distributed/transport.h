#pragma once

#include "distributed/collective.h"
#include "distributed/hosts.h"

namespace torch_tpu::distributed {

// As the source of a receive, this accepts whichever rank sends first.
constexpr int kAnyRank = -1;

// What is left of a call that has begun. The default is for a call that has already ended.
struct Completion {
  // Never blocks, and throws if the device has missed the call's deadline.
  std::function<bool()> has_ended = [] { return true; };
  // Blocks until later ops can use the result. For a receive, it returns the sender's rank.
  std::function<int()> finish = [] { return kAnyRank; };
};

// How vectors get from the device of one rank to that of another.
class Transport {
 public:
  virtual ~Transport() = default;

  virtual at::Tensor Run(const Collective& collective, const at::Tensor& vector) = 0;
  // Returns what is left of the latest Run, and forgets it.
  virtual Completion TakeLatest() { return {}; }
  // Both may block until the peer comes. `deliver` gets a new vector of the type of `like`.
  virtual Completion Send(const at::Tensor& vector, int to, int tag) = 0;
  virtual Completion Receive(const at::Tensor& like, int from, int tag,
                             std::function<void(const at::Tensor&)> deliver) = 0;
};

// Runs programs on all devices together, for a plugin that connects them.
std::unique_ptr<Transport> NewXlaTransport(Hosts hosts);
// Copies through the hosts, for a plugin that does not.
std::unique_ptr<Transport> NewGlooTransport(Hosts hosts);
// For a plan: answers as if each of the other ranks had the same vector.
std::unique_ptr<Transport> NewEchoTransport(int ranks);

// Returns the vector, or a copy of it, that fills a storage whose array has the vector's dtype.
at::Tensor Whole(const at::Tensor& vector);

inline Type TypeOf(const at::Tensor& vector) { return {{vector.numel()}, vector.scalar_type()}; }

}  // namespace torch_tpu::distributed
