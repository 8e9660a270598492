#include "distributed/backend.h"

#include <torch/csrc/distributed/c10d/reducer_timer.hpp>

#include "device/runtime.h"
#include "device/state.h"
#include "dispatch/gradient_buckets.h"
#include "distributed/exchange.h"
#include "distributed/job.h"
#include "distributed/link.h"
#include "pjrt/client.h"

namespace torch_tpu::distributed {
namespace {

// As with NCCL, `wait` does not block for a collective on the device, and `isCompleted` may still
// be false afterwards.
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

std::vector<Tensors> AsLists(const Tensors& tensors) {
  std::vector<Tensors> lists;
  lists.reserve(tensors.size());
  for (const Tensor& tensor : tensors) lists.push_back({tensor});
  return lists;
}

class TpuBackend final : public c10d::Backend {
 public:
  TpuBackend(const Hosts& hosts, const Membership& membership)
      : Backend(hosts.rank(), hosts.size()),
        exchange_(std::make_shared<Exchange>(hosts, membership)) {
    init();
  }

  // NOLINTNEXTLINE(readability-const-return-type)
  const std::string getBackendName() const override { return "tpu_dist"; }
  c10::intrusive_ptr<Options> getBackendOptions() override {
    return c10::make_intrusive<Options>(getBackendName(), exchange_->hosts().timeout());
  }
  void setTimeout(std::chrono::milliseconds timeout) override {
    exchange_->hosts().SetTimeout(timeout);
  }
  void abort() override { exchange_->Abort(); }
  void shutdown() override { exchange_->Shutdown(); }
  vote::DelegateRef delegate() const { return exchange_->delegate(); }

  WorkRef broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) override {
    Staging staging = exchange_->Stage(options.asyncOp);
    int root = Checked(options.rootRank);
    Tensor tensor = root == rank_ ? staging.In(Only(tensors)) : staging.Out(Only(tensors));
    return Call(staging, tensors,
                [=](Exchange& exchange) { exchange.Broadcast("broadcast", tensor, root); });
  }

  WorkRef allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override {
    if (Only(tensors).is_sparse()) {
      TORCH_CHECK_VALUE(options.reduceOp.op_ == c10d::ReduceOp::SUM,
                        "all_reduce can only sum sparse tensors");
      return Call(exchange_->Stage(/*is_async=*/false), tensors,
                  [=](Exchange& exchange) { exchange.SumSparse(tensors[0]); });
    }
    Tensors one = {Only(tensors)};
    return allreduce_coalesced(one, {options});
  }

  WorkRef allreduce_coalesced(Tensors& tensors,
                              const c10d::AllreduceCoalescedOptions& options) override {
    std::ranges::for_each(tensors, dispatch::JoinGradientBucket);
    Staging staging = exchange_->Stage(options.asyncOp);
    Tensors all = staging.Each(&Staging::InOut, tensors);
    return Call(staging, tensors, [=](Exchange& exchange) {
      for (const Tensor& tensor : all)
        exchange.AllReduce("all_reduce", tensor, tensor, options.reduceOp);
    });
  }

  WorkRef reduce(Tensors& tensors, const c10d::ReduceOptions& options) override {
    Staging staging = exchange_->Stage(options.asyncOp);
    Tensor in = staging.In(Only(tensors));
    Tensor out = Checked(options.rootRank) == rank_ ? staging.Out(tensors[0]) : at::empty_like(in);
    return Call(staging, tensors, [=](Exchange& exchange) {
      exchange.AllReduce(c10::str("reduce to rank ", options.rootRank), out, in, options.reduceOp);
    });
  }

  WorkRef allgather(std::vector<Tensors>& outs, Tensors& ins,
                    const c10d::AllgatherOptions& options) override {
    return AllGather("all_gather", {PerRank(Only(outs))}, {Only(ins)}, options.asyncOp);
  }

  WorkRef _allgather_base(Tensor& out, Tensor& in, const c10d::AllgatherOptions& options) override {
    return AllGather("all_gather", {Tensors{out}}, {in}, options.asyncOp);
  }

  // `outs` has a list for each rank, with a tensor for each of `ins`.
  WorkRef allgather_coalesced(std::vector<Tensors>& outs, Tensors& ins,
                              const c10d::AllgatherOptions& options) override {
    std::vector<Tensors> columns(ins.size());
    for (size_t i = 0; i < ins.size(); ++i) {
      for (const Tensors& of_rank : outs) columns[i].push_back(of_rank.at(i));
      columns[i] = PerRank(columns[i]);
    }
    return AllGather("all_gather", columns, ins, options.asyncOp);
  }

  WorkRef allgather_into_tensor_coalesced(Tensors& outs, Tensors& ins,
                                          const c10d::AllgatherOptions& options) override {
    return AllGather("all_gather", AsLists(outs), ins, options.asyncOp);
  }

  WorkRef gather(std::vector<Tensors>& outs, Tensors& ins,
                 const c10d::GatherOptions& options) override {
    Tensors parts = Checked(options.rootRank) == rank_ ? PerRank(Only(outs)) : Tensors();
    return AllGather(c10::str("gather to rank ", options.rootRank), {parts}, {Only(ins)},
                     options.asyncOp);
  }

  WorkRef scatter(Tensors& outs, std::vector<Tensors>& ins,
                  const c10d::ScatterOptions& options) override {
    Staging staging = exchange_->Stage(options.asyncOp);
    int root = Checked(options.rootRank);
    Tensors parts = root == rank_ ? staging.Each(&Staging::In, PerRank(Only(ins))) : Tensors();
    Tensor out = staging.Out(Only(outs));
    return Call(staging, outs, [=](Exchange& exchange) { exchange.Scatter(out, parts, root); });
  }

  WorkRef reduce_scatter(Tensors& outs, std::vector<Tensors>& ins,
                         const c10d::ReduceScatterOptions& options) override {
    return ReduceScatter({Only(outs)}, {PerRank(Only(ins))}, options);
  }

  WorkRef _reduce_scatter_base(Tensor& out, Tensor& in,
                               const c10d::ReduceScatterOptions& options) override {
    return ReduceScatter({out}, {Tensors{in}}, options);
  }

  WorkRef reduce_scatter_tensor_coalesced(Tensors& outs, Tensors& ins,
                                          const c10d::ReduceScatterOptions& options) override {
    return ReduceScatter(outs, AsLists(ins), options);
  }

  WorkRef alltoall_base(Tensor& out, Tensor& in, Dims& out_counts, Dims& in_counts,
                        const c10d::AllToAllOptions& options) override {
    Staging staging = exchange_->Stage(options.asyncOp);
    Tensor sent = staging.In(in);
    Tensor received = staging.Out(out);
    return Call(staging, {out}, [=](Exchange& exchange) {
      exchange.AllToAll(received, sent, out_counts, in_counts);
    });
  }

  WorkRef alltoall(Tensors& outs, Tensors& ins, const c10d::AllToAllOptions& options) override {
    Staging staging = exchange_->Stage(options.asyncOp);
    Tensors sent = staging.Each(&Staging::In, PerRank(ins));
    Tensors received = staging.Each(&Staging::Out, PerRank(outs));
    return Call(staging, outs, [=](Exchange& exchange) {
      Tensors flat;
      for (const Tensor& in : sent) flat.push_back(in.detach().flatten());
      Dims counts = CountsOf(received);
      Tensor all = received[0].new_empty({c10::sum_integers(counts)});
      exchange.AllToAll(all, at::cat(flat), counts, CountsOf(sent));
      for (size_t i = 0; const Tensor& part : all.split_with_sizes(counts)) {
        received[i].variable_data().copy_(part.view(received[i].sizes()));
        ++i;
      }
    });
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
    int from = exchange_->hosts().AreSimulated() ? (rank_ + 1) % size_ : kAnyRank;
    return Submit({from, rank_, tag, Only(tensors)});
  }

  bool supportsCoalescing() const override { return true; }
  void startCoalescing() override { batch_.emplace(); }

  WorkRef endCoalescing() override {
    return c10::make_intrusive<Work>(
        Tensors(), std::exchange(batch_, std::nullopt).value_or(std::vector<Completion>()));
  }

  WorkRef barrier(const c10d::BarrierOptions& options) override {
    auto synchronize = [] {
      device::DeviceState::Lock(device::CurrentDevice())->Synchronize(tape::CutReason::kBarrier);
    };
    if (!options.asyncOp) {
      Backlog::FinishCallsOfThisThread();
      synchronize();
      exchange_->Barrier(/*is_async=*/false).finish();
      return NewWork({}, {});
    }
    Completion meeting = exchange_->Barrier(/*is_async=*/true);
    return NewWork({}, {meeting.has_ended, [=] {
                          meeting.finish();
                          synchronize();
                          return kAnyRank;
                        }});
  }

  void monitoredBarrier(const c10d::BarrierOptions& options, bool /*wait_all_ranks*/) override {
    const Hosts& hosts = exchange_->hosts();
    hosts.RollCall(options.timeout == c10d::kUnsetTimeout ? hosts.timeout() : options.timeout);
  }

 private:
  struct Transfer {
    int from, to, tag;
    Tensor tensor;
  };

  // Each of `outs` is the list of results for one of `ins`.
  WorkRef AllGather(const std::string& name, std::vector<Tensors> outs, Tensors ins,
                    bool is_async) {
    Staging staging = exchange_->Stage(is_async);
    Tensors results;
    for (Tensors& parts : outs) {
      std::ranges::copy(parts, std::back_inserter(results));
      parts = staging.Each(&Staging::Out, parts);
    }
    ins = staging.Each(&Staging::In, ins);
    return Call(staging, results, [=](Exchange& exchange) {
      for (size_t i = 0; i < ins.size(); ++i) exchange.AllGather(name, outs.at(i), ins[i]);
    });
  }

  // Each of `ins` is the list of operands for one of `outs`.
  WorkRef ReduceScatter(const Tensors& outs, std::vector<Tensors> ins,
                        const c10d::ReduceScatterOptions& options) {
    Staging staging = exchange_->Stage(options.asyncOp);
    for (Tensors& parts : ins) parts = staging.Each(&Staging::In, parts);
    Tensors received = staging.Each(&Staging::Out, outs);
    return Call(staging, outs, [=](Exchange& exchange) {
      for (size_t i = 0; i < ins.size(); ++i) {
        exchange.ReduceScatter("reduce_scatter", received.at(i), ins[i], options.reduceOp);
      }
    });
  }

  WorkRef Call(const Staging& staging, Tensors results, std::function<void(Exchange&)> run) {
    auto call = [exchange = exchange_, run = std::move(run)] { run(*exchange); };
    return NewWork(std::move(results), exchange_->Call(staging, std::move(call)));
  }

  // Within a batch, the work that ends the batch stands for all.
  WorkRef NewWork(Tensors results, Completion completion) {
    if (batch_) batch_->push_back(std::exchange(completion, {}));
    return c10::make_intrusive<Work>(std::move(results), std::vector{std::move(completion)});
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
    const auto& [from, to, tag, tensor] = transfer;
    return NewWork({tensor}, from == rank_ ? exchange_->Send(tensor, to, tag)
                                           : exchange_->Receive(tensor, from, tag));
  }

  // An asynchronous call may outlive the backend.
  std::shared_ptr<Exchange> exchange_;
  std::optional<std::vector<Completion>> batch_;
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

c10::intrusive_ptr<c10d::Backend> NewBackend(const Hosts& hosts, const c10d::Backend* job,
                                             const Dims& ranks) {
  if (!hosts.AreSimulated()) InferJob(hosts);
  device::before_synchronize = Backlog::FinishCallsOfThisThread;
  if (hosts.size() > 1) dispatch::ExpectGradientBuckets();
  const auto* ours = dynamic_cast<const TpuBackend*>(job);
  return c10::make_intrusive<TpuBackend>(hosts,
                                         Membership{ours ? ours->delegate() : nullptr, ranks});
}

void LeaveJobs(const std::string& error) {
  if (!pjrt::HasClient() || pjrt::IsForkedChild()) return;
  if (!error.empty()) return LeaveArbiters("has ended with " + error);
  Succeeds(Backlog::FinishCallsOfThisThread);
  for (c10::DeviceIndex index = 0; HasArbiters() && index < device::DeviceCount(); ++index) {
    device::DeviceState::Access state = device::DeviceState::Lock(index);
    if (state->recorder().HasCollectives()) state->recorder().Report(tape::CutReason::kGroupEnds);
    // A device that is stuck raises again when it is shut down.
    Succeeds([&] { state->runner().Await(tape::Work::All(), tape::Progress::kFinished); });
  }
  LeaveArbiters("has ended");
  AwaitOtherRanks();
}

}  // namespace torch_tpu::distributed
