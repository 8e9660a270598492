#include "device/state.h"
#include "distributed/transport.h"

namespace torch_tpu::distributed {
namespace {

using at::Tensor;

// Like a real collective, each simulated one cuts the tape and writes a buffer of its own.
class EchoTransport final : public Transport {
 public:
  explicit EchoTransport(int ranks) : ranks_(ranks) {}

  Tensor Run(const Collective& collective, const Tensor& vector) override {
    if (vector.is_cpu()) return Echo(collective, vector).clone();
    Tensor input = Launched(vector);
    return Launched(Echo(collective, input));
  }

  Completion Send(const Tensor& vector, int /*to*/, int /*tag*/) override {
    if (!vector.is_cpu()) Launched(vector);
    return {};
  }

  Completion Receive(const Tensor& like, int from, int /*tag*/,
                     std::function<void(const Tensor&)> deliver) override {
    deliver(Run({.kind = Collective::kSend}, like));
    return {.finish = [from] { return from; }};
  }

 private:
  static Tensor Launched(const Tensor& vector) {
    Tensor whole = Whole(vector);
    device::DeviceState::Lock(vector.device().index())
        ->recorder()
        .Report(tape::CutReason::kCollective);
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
