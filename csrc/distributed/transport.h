#pragma once

#include "distributed/hosts.h"
#include "hlo/collective.h"

namespace torch_tpu::distributed {

// As the source of a receive, this accepts whichever rank sends first.
constexpr int kAnyRank = -1;

// A primitive collective as a part of one call of the user's.
struct Collective : hlo::Collective {
  // The function that the user called, and the shape of the tensor, for error messages.
  std::string name;
  Dims shape;

  // Returns what the ranks must agree on, and the shape as a remark, such as "all_reduce on 8
  // elements of Float by sum (shape [2, 4])".
  std::string Describe(const Type& input, const char* suffix = "") const;
};

// What is left of a call that has begun. The default is for a call that has already ended.
struct Completion {
  // Never blocks, and throws if the call has failed or has missed its deadline.
  std::function<bool()> has_ended = [] { return true; };
  // Blocks until later ops can use the result. For a receive, it returns the sender's rank.
  std::function<int()> finish = [] { return kAnyRank; };
};

// How vectors get from the device of one rank to that of another.
class Transport {
 public:
  virtual ~Transport() = default;

  virtual at::Tensor Run(const Collective& collective, const at::Tensor& vector) = 0;
  // Neither waits for the peer. `deliver` gets a new vector of the type of `like`.
  virtual Completion Send(const at::Tensor& vector, int to, int tag) = 0;
  virtual Completion Receive(const at::Tensor& like, int from, int tag,
                             std::function<void(const at::Tensor&)> deliver) = 0;
};

// Copies through the hosts, for a plugin that does not connect the devices.
std::unique_ptr<Transport> NewGlooTransport(Hosts hosts);
// For a plan: answers as if each of the other ranks had the same vector.
std::unique_ptr<Transport> NewEchoTransport(int ranks);

// Returns the vector, or a copy of it, that fills a storage whose array has the vector's dtype.
at::Tensor Whole(const at::Tensor& vector);

inline Type TypeOf(const at::Tensor& vector) { return {{vector.numel()}, vector.scalar_type()}; }

}  // namespace torch_tpu::distributed
