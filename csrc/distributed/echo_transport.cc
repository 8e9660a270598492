#include "device/state.h"
#include "distributed/transport.h"

namespace torch_tpu::distributed {
namespace {

using at::Tensor;

// Like a real collective, each simulated one writes a buffer of its own. A plan learns of its size
// through the journal.
class EchoTransport final : public Transport {
 public:
  explicit EchoTransport(int ranks) : ranks_(ranks) {}

  Tensor Run(const Collective& collective, const Tensor& vector) override {
    if (vector.is_cpu()) return Echo(collective, vector).clone();
    constexpr std::array kKinds = {"all_reduce", "reduce_scatter", "broadcast", "all_gather",
                                   "all_to_all"};
    Report(kKinds.at(collective.kind), vector, ranks_);
    return Echo(collective, vector);
  }

  Completion Send(const Tensor& vector, int /*to*/, int /*tag*/) override {
    if (!vector.is_cpu()) Transfer(vector);
    return {};
  }

  Completion Receive(const Tensor& like, int from, int /*tag*/,
                     std::function<void(const Tensor&)> deliver) override {
    deliver(like.is_cpu() ? like.clone() : Transfer(like) * 1);
    return {.finish = [from] { return from; }};
  }

 private:
  static void Report(const char* kind, const Tensor& vector, int64_t ranks) {
    Journal::Add("tpu::collective", {c10::str(kind, " ", vector.nbytes(), " ", ranks)});
  }

  static Tensor Transfer(const Tensor& vector) {
    Report("send", vector, 2);
    Tensor whole = Whole(vector);
    device::DeviceState::Lock(vector.device().index())
        ->recorder()
        .Report(tape::CutReason::kTransfer);
    return whole;
  }

  Tensor Echo(const Collective& collective, const Tensor& vector) const {
    int64_t copies = collective.reduction == Collective::kSum ? ranks_ : 1;
    if (collective.kind == Collective::kAllGather) return vector.repeat({ranks_});
    if (collective.kind == Collective::kAllReduce) return vector * copies;
    if (collective.kind == Collective::kReduceScatter)
      return vector.narrow(0, 0, vector.numel() / ranks_) * copies;
    return vector * 1;
  }

  int64_t ranks_;
};

}  // namespace

std::unique_ptr<Transport> NewEchoTransport(int ranks) {
  return std::make_unique<EchoTransport>(ranks);
}

}  // namespace torch_tpu::distributed
