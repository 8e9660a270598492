#include "distributed/backend.h"

#include <torch/csrc/distributed/c10d/reducer_timer.hpp>

#include "device/runtime.h"
#include "device/state.h"
#include "distributed/exchange.h"
#include "distributed/job.h"

namespace torch_tpu::distributed {
namespace {

// A device runs its work in order. So as with NCCL, `wait` does not block for a collective that has
// been launched, and `isCompleted` may still be false afterwards.
class Work final : public c10d::Work {
 public:
  Work(Tensors results, std::vector<Completion> parts)
      : results_(std::move(results)), parts_(std::move(parts)) {}

  bool wait(std::chrono::milliseconds /*timeout*/) override {
    std::scoped_lock lock(mutex_);
    Finish();
    return true;
  }

  bool isCompleted() override {
    // If the lock is taken, another thread is still waiting.
    std::unique_lock lock(mutex_, std::try_to_lock);
    if (!lock || !std::ranges::all_of(parts_, [](Completion& part) { return part.has_ended(); }))
      return false;
    Finish();
    return true;
  }

  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
    wait(kNoTimeout);
    auto future = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors());
    future->markCompleted(results_);
    return future;
  }

  Tensors result() override { return results_; }
  int sourceRank() const override { return source_; }

 private:
  void Finish() {
    for (; finished_ < parts_.size(); ++finished_) source_ = parts_[finished_].finish();
  }

  Tensors results_;
  std::vector<Completion> parts_;
  size_t finished_ = 0;
  int source_ = kAnyRank;
};

template <typename T>
const T& Only(const std::vector<T>& list) {
  TORCH_CHECK_VALUE(list.size() == 1, "tpu_dist takes one tensor per rank, but got ", list.size());
  return list[0];
}

Dims CountsOf(const Tensors& tensors) {
  Dims counts;
  for (const Tensor& tensor : tensors) counts.push_back(tensor.numel());
  return counts;
}

class TpuBackend final : public c10d::Backend {
 public:
  explicit TpuBackend(const Hosts& hosts) : Backend(hosts.rank(), hosts.size()), exchange_(hosts) {
    init();
  }

  // NOLINTNEXTLINE(readability-const-return-type)
  const std::string getBackendName() const override { return "tpu_dist"; }
  c10::intrusive_ptr<Options> getBackendOptions() override {
    return c10::make_intrusive<Options>(getBackendName(), exchange_.hosts().timeout());
  }
  void setTimeout(std::chrono::milliseconds timeout) override {
    exchange_.hosts().SetTimeout(timeout);
  }
  void abort() override { exchange_.hosts().Abort(); }

  WorkRef broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) override {
    exchange_.Broadcast("broadcast", Only(tensors), Checked(options.rootRank));
    return Launched(tensors);
  }

  WorkRef allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override {
    exchange_.AllReduce("all_reduce", Only(tensors), Only(tensors), options.reduceOp);
    return Launched(tensors);
  }

  WorkRef allreduce_coalesced(Tensors& tensors,
                              const c10d::AllreduceCoalescedOptions& options) override {
    for (const Tensor& tensor : tensors)
      exchange_.AllReduce("all_reduce", tensor, tensor, options.reduceOp);
    return Launched(tensors);
  }

  WorkRef reduce(Tensors& tensors, const c10d::ReduceOptions& options) override {
    const Tensor& tensor = Only(tensors);
    Tensor out = Checked(options.rootRank) == rank_ ? tensor : at::empty_like(tensor);
    exchange_.AllReduce(c10::str("reduce to rank ", options.rootRank), out, tensor,
                        options.reduceOp);
    return Launched(tensors);
  }

  WorkRef allgather(std::vector<Tensors>& outs, Tensors& ins,
                    const c10d::AllgatherOptions& /*options*/) override {
    exchange_.AllGather("all_gather", PerRank(Only(outs)), Only(ins));
    return Launched(outs[0]);
  }

  WorkRef _allgather_base(Tensor& out, Tensor& in,
                          const c10d::AllgatherOptions& /*options*/) override {
    exchange_.AllGather("all_gather", {out}, in);
    return Launched({out});
  }

  // `outs` has a list for each rank, with a tensor for each of `ins`.
  WorkRef allgather_coalesced(std::vector<Tensors>& outs, Tensors& ins,
                              const c10d::AllgatherOptions& /*options*/) override {
    Tensors all;
    for (size_t i = 0; i < ins.size(); ++i) {
      Tensors column;
      for (const Tensors& of_rank : outs) column.push_back(of_rank.at(i));
      exchange_.AllGather("all_gather", PerRank(column), ins[i]);
      all.insert(all.end(), column.begin(), column.end());
    }
    return Launched(all);
  }

  WorkRef allgather_into_tensor_coalesced(Tensors& outs, Tensors& ins,
                                          const c10d::AllgatherOptions& /*options*/) override {
    for (size_t i = 0; i < ins.size(); ++i) exchange_.AllGather("all_gather", {outs.at(i)}, ins[i]);
    return Launched(outs);
  }

  WorkRef gather(std::vector<Tensors>& outs, Tensors& ins,
                 const c10d::GatherOptions& options) override {
    Tensors parts = Checked(options.rootRank) == rank_ ? PerRank(Only(outs)) : Tensors();
    exchange_.AllGather(c10::str("gather to rank ", options.rootRank), parts, Only(ins));
    return Launched(parts);
  }

  WorkRef scatter(Tensors& outs, std::vector<Tensors>& ins,
                  const c10d::ScatterOptions& options) override {
    int root = Checked(options.rootRank);
    exchange_.Scatter(Only(outs), root == rank_ ? PerRank(Only(ins)) : Tensors(), root);
    return Launched(outs);
  }

  WorkRef reduce_scatter(Tensors& outs, std::vector<Tensors>& ins,
                         const c10d::ReduceScatterOptions& options) override {
    exchange_.ReduceScatter("reduce_scatter", Only(outs), PerRank(Only(ins)), options.reduceOp);
    return Launched(outs);
  }

  WorkRef _reduce_scatter_base(Tensor& out, Tensor& in,
                               const c10d::ReduceScatterOptions& options) override {
    exchange_.ReduceScatter("reduce_scatter", out, {in}, options.reduceOp);
    return Launched({out});
  }

  WorkRef reduce_scatter_tensor_coalesced(Tensors& outs, Tensors& ins,
                                          const c10d::ReduceScatterOptions& options) override {
    for (size_t i = 0; i < ins.size(); ++i)
      exchange_.ReduceScatter("reduce_scatter", outs.at(i), {ins[i]}, options.reduceOp);
    return Launched(outs);
  }

  WorkRef alltoall_base(Tensor& out, Tensor& in, Dims& out_counts, Dims& in_counts,
                        const c10d::AllToAllOptions& /*options*/) override {
    exchange_.AllToAll(out, in, out_counts, in_counts);
    return Launched({out});
  }

  WorkRef alltoall(Tensors& outs, Tensors& ins, const c10d::AllToAllOptions& /*options*/) override {
    Tensors flat;
    for (const Tensor& in : PerRank(ins)) flat.push_back(in.detach().flatten());
    Dims counts = CountsOf(PerRank(outs));
    Tensor all = outs[0].new_empty({c10::sum_integers(counts)});
    exchange_.AllToAll(all, at::cat(flat), counts, CountsOf(ins));
    for (size_t i = 0; const Tensor& part : all.split_with_sizes(counts)) {
      outs[i].variable_data().copy_(part.view(outs[i].sizes()));
      ++i;
    }
    return Launched(outs);
  }

  WorkRef send(Tensors& tensors, int to, int tag) override {
    return Submit({rank_, Checked(to), tag, Only(tensors)});
  }

  WorkRef recv(Tensors& tensors, int from, int tag) override {
    return Submit({Checked(from), rank_, tag, Only(tensors)});
  }

  WorkRef recvAnysource(Tensors& tensors, int tag) override {
    TORCH_CHECK_VALUE(size_ > 1, "a group of one rank has no other rank to receive from");
    TORCH_CHECK_VALUE(!batch_, "a receive in a batch needs a source rank");
    int from = exchange_.hosts().AreSimulated() ? (rank_ + 1) % size_ : kAnyRank;
    return Submit({from, rank_, tag, Only(tensors)});
  }

  bool supportsCoalescing() const override { return true; }
  void startCoalescing() override { batch_.emplace(); }

  // A transfer may wait for its peer, so all ranks have to take a batch in one order.
  WorkRef endCoalescing() override {
    std::vector<Transfer> batch =
        std::exchange(batch_, std::nullopt).value_or(std::vector<Transfer>());
    std::ranges::stable_sort(batch, {},
                             [](const Transfer& t) { return std::tuple(t.from, t.to, t.tag); });
    std::vector<Completion> parts;
    parts.reserve(batch.size());
    for (const Transfer& transfer : batch) parts.push_back(Start(transfer));
    return c10::make_intrusive<Work>(Tensors(), std::move(parts));
  }

  WorkRef barrier(const c10d::BarrierOptions& /*options*/) override {
    device::DeviceState::Lock(device::CurrentDevice())->Synchronize(tape::CutReason::kBarrier);
    exchange_.hosts().Rendezvous("barrier");
    return Launched({});
  }

  void monitoredBarrier(const c10d::BarrierOptions& options, bool /*wait_all_ranks*/) override {
    const Hosts& hosts = exchange_.hosts();
    hosts.RollCall(options.timeout == c10d::kUnsetTimeout ? hosts.timeout() : options.timeout);
  }

 private:
  struct Transfer {
    int from, to, tag;
    Tensor tensor;
  };

  WorkRef Launched(Tensors results) {
    return c10::make_intrusive<Work>(std::move(results), std::vector{exchange_.TakeLatest()});
  }

  int Checked(int64_t rank) const {
    TORCH_CHECK_VALUE(rank >= 0 && rank < size_, "there is no rank ", rank, " in a group of ",
                      size_);
    return static_cast<int>(rank);
  }

  Tensors PerRank(Tensors tensors) const {
    TORCH_CHECK_VALUE(std::ssize(tensors) == size_, "expected a list of ", size_,
                      " tensors, one for each rank, but got ", tensors.size());
    return tensors;
  }

  WorkRef Submit(const Transfer& transfer) {
    TORCH_CHECK_VALUE(transfer.from != transfer.to, "a rank cannot send to itself");
    TORCH_CHECK_VALUE(transfer.tag >= 0, "a tag must not be negative");
    if (batch_) batch_->push_back(transfer);
    return c10::make_intrusive<Work>(Tensors{transfer.tensor},
                                     std::vector{batch_ ? Completion() : Start(transfer)});
  }

  Completion Start(const Transfer& transfer) {
    const auto& [from, to, tag, tensor] = transfer;
    return from == rank_ ? exchange_.Send(tensor, to, tag) : exchange_.Receive(tensor, from, tag);
  }

  Exchange exchange_;
  std::optional<std::vector<Transfer>> batch_;
};

// DDP warns of a device that has no timer. Timing the device's work would mean waiting for it.
class NoTimer final : public c10d::Timer {
 public:
  explicit NoTimer(c10::Device /*device*/) {}
  std::optional<int64_t> measureDifference(Event /*start*/, Event /*end*/) override {
    return std::nullopt;
  }
};

const c10d::RegistererTimerRegistry kTimer(c10::kPrivateUse1, c10d::TimerRegistry(),
                                           c10d::RegistererTimerRegistry::DefaultCreator<NoTimer>);

}  // namespace

c10::intrusive_ptr<c10d::Backend> NewBackend(const Hosts& hosts) {
  if (!hosts.AreSimulated()) InferJob(hosts);
  return c10::make_intrusive<TpuBackend>(hosts);
}

}  // namespace torch_tpu::distributed
