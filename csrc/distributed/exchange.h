#pragma once

#include "distributed/transport.h"

namespace torch_tpu::distributed {

using at::Tensor;
using Tensors = std::vector<Tensor>;

// Collectives on tensors of any shape and dtype, made from a transport's few on vectors. Each takes
// the name of the user's call, and writes to `out`.
class Exchange {
 public:
  // Chooses the transport, so all ranks have to make theirs.
  explicit Exchange(Hosts hosts);

  void AllReduce(const std::string& name, const Tensor& out, const Tensor& in,
                 const c10d::ReduceOp& op);
  void Broadcast(const std::string& name, const Tensor& tensor, int root);
  // In these, `outs` or `ins` is one tensor for all ranks, or a tensor of any size for each.
  void AllGather(const std::string& name, const Tensors& outs, const Tensor& in);
  void ReduceScatter(const std::string& name, const Tensor& out, const Tensors& ins,
                     const c10d::ReduceOp& op);
  void Scatter(const Tensor& out, const Tensors& ins, int root);
  // The counts are of rows. With none, all ranks get as many.
  void AllToAll(const Tensor& out, const Tensor& in, Dims out_counts, Dims in_counts);
  Transport::Completion Send(const Tensor& tensor, int to, int tag);
  Transport::Completion Receive(const Tensor& tensor, int from, int tag);

  const Hosts& hosts() const { return hosts_; }

 private:
  Transport& TransportFor(const Tensor& tensor) const;
  Tensor Run(const Collective& collective, const Tensor& vector) const;
  Tensor Reduce(Collective collective, Tensor vector, DType dtype, const c10d::ReduceOp& op);
  Tensor ReduceOnEachRank(const Collective& collective, const Tensor& vector,
                          const c10d::ReduceOp& op);
  // Returns the most rows that any rank sends to any.
  int64_t AgreeOnCounts(const Dims& out_counts, const Dims& in_counts) const;

  Hosts hosts_;
  std::unique_ptr<Transport> gloo_;
  // Null if tpu tensors go through Gloo as CPU tensors do.
  std::unique_ptr<Transport> xla_;
};

}  // namespace torch_tpu::distributed
