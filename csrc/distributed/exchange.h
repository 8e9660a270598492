#pragma once

#include "distributed/backlog.h"
#include "distributed/xla_transport.h"

namespace torch_tpu::distributed {

using at::Tensor;
using Tensors = std::vector<Tensor>;

// Collectives on tensors of any shape and dtype, built from a Transport's few primitives on
// vectors. `name` is the function that the user called, for error messages. Results are written to
// `out` or `outs`.
class Exchange {
 public:
  // The ranks agree on a transport here, so every rank of the group must call this constructor.
  Exchange(Hosts hosts, const Membership& membership);

  // Each collective has to be called within `run`, on tensors that have gone through the staging.
  // An asynchronous call may run later, so `run` has to own all that it uses.
  Staging Stage(bool is_async) const;
  Completion Call(Staging staging, std::function<void()> run);

  void AllReduce(const std::string& name, const Tensor& out, const Tensor& in,
                 const c10d::ReduceOp& op);
  void SumSparse(const Tensor& tensor);
  void Broadcast(const std::string& name, const Tensor& tensor, int root);
  // In the next three, `outs` or `ins` is either a single tensor that holds the parts of all ranks,
  // or one tensor per rank, whose sizes may differ.
  void AllGather(const std::string& name, const Tensors& outs, const Tensor& in);
  void ReduceScatter(const std::string& name, const Tensor& out, const Tensors& ins,
                     const c10d::ReduceOp& op);
  void Scatter(const Tensor& out, const Tensors& ins, int root);
  // The counts are rows per rank. Empty counts mean an even split.
  void AllToAll(const Tensor& out, const Tensor& in, Dims out_counts, Dims in_counts);
  Completion Send(const Tensor& tensor, int to, int tag);
  Completion Receive(const Tensor& tensor, int from, int tag);
  // A meeting of the hosts. Unlike the collectives, it is a call of its own.
  Completion Barrier(bool is_async);
  void Abort();
  // Finishes the calls that the other ranks may be waiting for.
  void Shutdown();

  const Hosts& hosts() const { return hosts_; }
  vote::DelegateRef delegate() const { return xla_ ? xla_->delegate() : nullptr; }

 private:
  bool DefersCalls() const { return !xla_ && hosts_.size() > 1 && !hosts_.AreSimulated(); }
  Transport& TransportFor(const Tensor& tensor) const;
  Tensor Run(const Collective& collective, const Tensor& vector) const;
  Tensor Reduce(Collective collective, Tensor vector, DType dtype, const c10d::ReduceOp& op);
  Tensor ReduceOnEachRank(const Collective& collective, const Tensor& vector,
                          const c10d::ReduceOp& op);
  // Returns the greatest number of rows that any rank sends to any rank.
  int64_t AgreeOnCounts(const Dims& out_counts, const Dims& in_counts) const;

  Hosts hosts_;
  std::unique_ptr<Transport> gloo_;
  // Null if tpu tensors go through Gloo as CPU tensors do.
  std::shared_ptr<XlaTransport> xla_;
  std::shared_ptr<Backlog> backlog_ = std::make_shared<Backlog>();
};

}  // namespace torch_tpu::distributed
