// Each collective is a program of its own, launched after a cut. If it were fused with its
// neighbours, the programs would differ between ranks as soon as one rank read a value.

#include <set>

#include "cache/executables.h"
#include "device/state.h"
#include "device/tensor.h"
#include "distributed/transport.h"
#include "hlo/shape.h"
#include "pjrt/client.h"

namespace torch_tpu::distributed {
namespace {

using at::Tensor;
using device::DeviceState;
using tape::DataRef;

DataRef Launch(const DeviceState::Access& state, const pjrt::Executable& executable,
               const DataRef& input, const Type& result_type,
               std::optional<execute::Deadline> deadline = {}) {
  auto outcome = state->executor().Launch(executable, input, result_type, std::move(deadline));
  if (const auto* fault = std::get_if<tape::FaultRef>(&outcome)) state->Raise(*fault);
  return std::get<DataRef>(outcome);
}

// Launches all that the vector waits for, and returns the vector in a buffer of exactly its type.
// The shape that an array is stored in, and its padding, depend on what each rank did before.
DataRef Materialize(const Tensor& vector) {
  DeviceState::Access state = DeviceState::Lock(vector.device().index());
  DataRef data = device::StateOf(vector).data;
  state->recorder().Report(tape::CutReason::kCollective);
  state->Require(data, tape::Progress::kLaunched, tape::CutReason::kCollective);
  if (data->buffer_type() == TypeOf(vector) && !data->padding()) return data;
  hlo::Function function;
  hlo::Value flat =
      padding::FlattenWithoutPadding(function.AddParameter({data->buffer_type()}), data->padding());
  std::string text = "func.func @main" + function.Finish({flat}).text;
  cache::ExecutableRef flatten;
  state->mutex().Released([&] {
    flatten = cache::GetOrCompile(text, Hash().Add(text), {}, {"flattening for a collective"});
  });
  return Launch(state, *flatten, data, TypeOf(vector));
}

class XlaTransport final : public Transport {
 public:
  explicit XlaTransport(Hosts hosts)
      : hosts_(std::move(hosts)), device_ids_(hosts_.size(), kUnknown) {}

  Tensor Run(const Collective& collective, const Tensor& vector) override {
    return RunAmong(Range(0, hosts_.size()), collective, vector,
                    [&](const std::string& call) { hosts_.Rendezvous(call); });
  }

  Completion Send(const Tensor& vector, int to, int tag) override {
    Pass(vector, hosts_.rank(), to, tag);
    return nullptr;
  }

  Completion Receive(const Tensor& like, int from, int tag,
                     std::function<void(const Tensor&)> deliver) override {
    deliver(Pass(at::zeros_like(like), from, hosts_.rank(), tag));
    return nullptr;
  }

 private:
  static constexpr int64_t kUnknown = -1;

  Tensor Pass(const Tensor& vector, int from, int to, int tag) {
    Collective send{
        .name = c10::str("send or recv with tag ", tag), .kind = Collective::kSend, .root = from};
    int peer = from == hosts_.rank() ? to : from;
    return RunAmong({from, to}, send, vector,
                    [&](const std::string& call) { hosts_.RendezvousWith(call, peer); });
  }

  Tensor RunAmong(const Dims& ranks, const Collective& collective, const Tensor& vector,
                  const std::function<void(const std::string&)>& rendezvous) {
    Type type = TypeOf(vector);
    // The suffix makes the ranks' hashes differ if one passes a CPU tensor, which goes over Gloo,
    // and another a tpu tensor. They then raise instead of hanging.
    std::string call = collective.Describe(type) + " on the device";
    Announce(vector.device().index());
    // This precedes the rendezvous, so that no device waits while another rank compiles its own
    // work.
    DataRef input = vector.numel() > 0 ? Materialize(Whole(vector)) : DataRef();
    rendezvous(call);
    if (!input) return vector;

    cache::ExecutableRef executable = Compile(collective.Stablehlo(type, std::ssize(ranks)), ranks);
    Type result_type = collective.ResultType(type, std::ssize(ranks));
    Tensor result = vector.new_empty(result_type.shape);
    execute::Deadline deadline{
        Clock::now() + hosts_.timeout,
        c10::str(call, " on rank ", hosts_.rank(), " has not finished in ", hosts_.timeout.count(),
                 " ms. Another rank may have died, and the device is waiting for it")};
    DeviceState::Access state = DeviceState::Lock(vector.device().index());
    device::StateOf(result).data = Launch(state, *executable, input, result_type, deadline);
    return result;
  }

  void Announce(int device) {
    int64_t id = pjrt::client().Id(pjrt::client().devices().at(device));
    int64_t& known = device_ids_[hosts_.rank()];
    if (known == kUnknown) hosts_.Publish("device", std::to_string(known = id));
    TORCH_CHECK_VALUE(known == id, "rank ", hosts_.rank(),
                      " has used another device than tpu:", device, " in this group");
  }

  cache::ExecutableRef Compile(const std::string& text, const Dims& ranks) {
    for (int64_t rank : ranks) {
      if (device_ids_[rank] == kUnknown)
        device_ids_[rank] = std::stoll(hosts_.Lookup("device", rank));
    }
    Dims ids = hlo::Pick(device_ids_, ranks);
    TORCH_CHECK_VALUE(std::set(ids.begin(), ids.end()).size() == ids.size(),
                      "two ranks of a group use the same device. Call torch.tpu.set_device first");
    return cache::GetOrCompile(text, Hash().Add(text).Add(ids), ids, {"a collective"});
  }

  Hosts hosts_;
  Dims device_ids_;
};

}  // namespace

std::unique_ptr<Transport> NewXlaTransport(Hosts hosts) {
  return std::make_unique<XlaTransport>(std::move(hosts));
}

}  // namespace torch_tpu::distributed
