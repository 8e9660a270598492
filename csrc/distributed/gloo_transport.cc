#include <future>

#include "base/hash.h"
#include "distributed/transport.h"

namespace torch_tpu::distributed {
namespace {

using at::Tensor;

c10d::ReduceOp ReduceOpOf(Collective::Reduction reduction) {
  using Op = c10d::ReduceOp;
  return std::array{Op::SUM, Op::PRODUCT, Op::MIN, Op::MAX}.at(reduction);
}

Tensor HostCopy(const Tensor& vector) {
  return at::empty({vector.numel()}, vector.scalar_type()).copy_(vector);
}

// Gloo can wait for a send or a receive, but cannot tell whether it has ended. So the first such
// question starts a thread that does the waiting.
class GlooWait {
 public:
  // `wait` waits for `works`, and returns the sender's rank.
  GlooWait(std::vector<WorkRef> works, std::function<int()> wait)
      : works_(std::move(works)), sender_(std::async(std::launch::deferred, std::move(wait))) {}
  GlooWait(const GlooWait&) = delete;
  GlooWait& operator=(const GlooWait&) = delete;
  // Aborting the works lets the thread end, which `thread_` waits for.
  ~GlooWait() {
    for (const WorkRef& work : works_) work->abort();
  }

  void StartThread() {
    if (!thread_.valid())
      thread_ = std::async(std::launch::async, [sender = sender_] { sender.wait(); });
  }

  bool HasEnded() {
    if (sender_.wait_for(std::chrono::seconds(0)) == std::future_status::ready) return true;
    StartThread();
    return false;
  }

  int Finish() const { return sender_.get(); }

 private:
  std::vector<WorkRef> works_;
  std::shared_future<int> sender_;
  std::future<void> thread_;
};

class GlooTransport final : public Transport {
 public:
  explicit GlooTransport(Hosts hosts) : hosts_(std::move(hosts)) {}

  Tensor Run(const Collective& collective, const Tensor& vector) override {
    Tensor host = HostCopy(vector);
    std::string call = collective.Describe(TypeOf(vector));
    hosts_.Rendezvous(call);
    if (host.numel() == 0) return vector;

    Tensor result = host;
    if (collective.kind == Collective::kAllGather || collective.kind == Collective::kAllToAll) {
      result = host.new_empty(collective.ResultType(TypeOf(vector), hosts_.size()).shape);
    }
    hosts_.Await(call, [&] { return Start(collective, host, result); });
    if (collective.kind == Collective::kReduceScatter)
      result = result.chunk(hosts_.size())[hosts_.rank()];
    return result.to(vector.device());
  }

  // A header with the length and dtype goes first, so that the receiver can detect a mismatch.
  Completion Send(const Tensor& vector, int to, int tag) override {
    std::vector<Tensor> type = {Header(vector)}, bytes = {HostCopy(vector).view(at::kByte)};
    std::vector works = {hosts_.gloo->send(type, to, HeaderTag(tag)),
                         hosts_.gloo->send(bytes, to, TagFor(vector, tag))};
    auto wait = std::make_shared<GlooWait>(works, [hosts = hosts_, works] {
      for (const WorkRef& work : works) hosts.Await("send", [&] { return work; });
      return hosts.rank();
    });
    return {[wait] { return wait->HasEnded(); }, [wait] { return wait->Finish(); }};
  }

  Completion Receive(const Tensor& like, int from, int tag,
                     std::function<void(const Tensor&)> deliver) override {
    Tensor host = at::empty({like.numel()}, like.scalar_type());
    auto receive_bytes = [gloo = hosts_.gloo, host, tag](int sender) {
      std::vector<Tensor> bytes = {host.view(at::kByte)};
      return gloo->recv(bytes, sender, TagFor(host, tag));
    };
    std::vector<Tensor> type = {Header(host)};
    std::vector works =
        from == kAnyRank
            ? std::vector{hosts_.gloo->recvAnysource(type, HeaderTag(tag))}
            : std::vector{hosts_.gloo->recv(type, from, HeaderTag(tag)), receive_bytes(from)};
    auto wait = std::make_shared<GlooWait>(works, [=, hosts = hosts_] {
      int sender = hosts.Await("recv", [&] { return works[0]; })->sourceRank();
      TORCH_CHECK_WITH(DistBackendError, type[0].equal(Header(host)), "recv on rank ", hosts.rank(),
                       " expects ", host.numel(), " elements of ", host.scalar_type(),
                       ", but rank ", sender, " sent ", type[0][0].item<int64_t>(), " of ",
                       static_cast<DType>(type[0][1].item<int64_t>()));
      hosts.Await("recv", [&] { return from == kAnyRank ? receive_bytes(sender) : works[1]; });
      return sender;
    });
    // A sender is blocked until its bytes are asked for, which must not wait for this thread.
    if (from == kAnyRank) wait->StartThread();
    return {[wait] { return wait->HasEnded(); },
            [=, device = like.device()] {
              int sender = wait->Finish();
              deliver(host.to(device));
              return sender;
            }};
  }

 private:
  static Tensor Header(const Tensor& vector) {
    return at::tensor({vector.numel(), static_cast<int64_t>(vector.scalar_type())});
  }

  static int HeaderTag(int tag) { return kFirstFreeTag + 2 * (tag % (1 << 29)); }

  // Gloo aborts the process if a message is longer than the receiver's buffer. The tag therefore
  // depends on the size, so that a message of the wrong size is never delivered.
  static int TagFor(const Tensor& vector, int tag) {
    return HeaderTag(static_cast<int>(Hash::Bucket()(Hash().Add(tag).Add(vector.nbytes())) >> 35)) +
           1;
  }

  WorkRef Start(const Collective& collective, const Tensor& input, const Tensor& result) const {
    // Gloo supports few dtypes, so collectives that only move data send raw bytes.
    Tensor from = input.view(at::kByte), to = result.view(at::kByte);
    std::vector<Tensor> numbers = {input}, bytes = {from};
    Dims even;
    switch (collective.kind) {
      case Collective::kBroadcast:
        return hosts_.gloo->broadcast(bytes, {.rootRank = collective.root});
      case Collective::kAllGather:
        return hosts_.gloo->_allgather_base(to, from);
      case Collective::kAllToAll:
        return hosts_.gloo->alltoall_base(to, from, even, even);
      default:
        return hosts_.gloo->allreduce(numbers, {.reduceOp = ReduceOpOf(collective.reduction)});
    }
  }

  Hosts hosts_;
};

}  // namespace

std::unique_ptr<Transport> NewGlooTransport(Hosts hosts) {
  return std::make_unique<GlooTransport>(std::move(hosts));
}

}  // namespace torch_tpu::distributed
