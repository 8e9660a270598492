// Each collective is a program of its own, launched after a cut. Fused with its neighbours, it
// would differ between ranks as soon as one of them read a value.

#include <set>

#include "cache/executables.h"
#include "device/tensor.h"
#include "dispatch/record.h"
#include "distributed/transport.h"
#include "hlo/shape.h"
#include "pjrt/client.h"
#include "tape/tape.h"

namespace torch_tpu::distributed {
namespace {

using at::Tensor;
using graph::DataRef;
using graph::Tape;

std::pair<DataRef, std::shared_ptr<graph::Launched>> Launch(const Tape::Access& tape,
                                                            const pjrt::Executable& executable,
                                                            const DataRef& input,
                                                            const Type& type) {
  tape->queue().MakeRoom();
  input->RequireIntact();
  auto [buffers, launched] = tape->queue().Launch(
      executable, {.arguments = {input->buffer()->get()}, .new_bytes = type.bytes()});
  auto result = c10::make_intrusive<graph::Data>(input->device(), std::make_shared<Type>(type));
  result->SetBuffer(std::move(buffers[0]));
  launched->outputs.emplace_back(result, DataRef());
  launched->thread = graph::CurrentThread();
  return {result, launched};
}

// The shape that an array is stored in, and its padding, depend on what each rank did before.
std::string FlatteningOf(const graph::Data& data) {
  hlo::Function function;
  hlo::Value x = function.AddParameter({data.buffer_type()});
  if (data.padding()) {
    Dims bounds, sizes;
    padding::Axis all = padding::Merged(data.padding()->layout);
    for (const padding::Axis::Factor& factor : all.factors()) {
      bounds.push_back(factor.bound);
      sizes.push_back(factor.size);
    }
    x = hlo::Slice(hlo::Reshape(x, bounds), Dims(sizes.size(), 0), sizes, Dims(sizes.size(), 1));
  }
  return "func.func @main" + function.Finish({hlo::Flatten(x)}).text;
}

// Launches all that the vector waits for, and returns it in a buffer of exactly its type.
DataRef Materialize(const Tensor& vector) {
  auto tape = Tape::Lock(vector.device().index());
  DataRef data = device::StateOf(vector).data;
  tape->Launch(kCollective);
  data->RequireIntact();
  if (data->buffer_type() == TypeOf(vector) && !data->padding()) return data;
  std::string text = FlatteningOf(*data);
  cache::ExecutableRef flatten =
      cache::GetOrCompile(text, Hash().Add(text), {}, {"flattening for a collective"});
  return Launch(tape, *flatten, data, TypeOf(vector)).first;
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
                  const std::function<void(const std::string&)>& meet) {
    Type type = TypeOf(vector);
    // In other words than a rank would use that passed a CPU tensor, which takes another way.
    std::string call = collective.Describe(type) + " on the device";
    Announce(vector.device().index());
    // Before the meeting, so that no device waits while another rank compiles its own work.
    DataRef input = vector.numel() > 0 ? Materialize(Whole(vector)) : DataRef();
    meet(call);
    if (!input) return vector;

    cache::ExecutableRef executable = Compile(collective.Stablehlo(type, std::ssize(ranks)), ranks);
    Type result_type = collective.ResultType(type, std::ssize(ranks));
    Tensor result = vector.new_empty(result_type.shape);
    auto tape = Tape::Lock(input->device());
    auto [output, launched] = Launch(tape, *executable, input, result_type);
    device::StateOf(result).data = output;
    launched->deadline = Clock::now() + hosts_.timeout;
    launched->if_late =
        c10::str(call, " on rank ", hosts_.rank(), " has not finished in ", hosts_.timeout.count(),
                 " ms. Another rank may have died, and the device is waiting for it");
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
    // Ranks within one process find each other only if they run the very same executable.
    static std::mutex one_at_a_time;
    std::scoped_lock lock(one_at_a_time);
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
