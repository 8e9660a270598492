// Each collective is a program of its own, launched after a cut. If it were fused with its
// neighbours, the programs would differ between ranks as soon as one rank read a value.

#include <map>
#include <random>
#include <set>
#include <sstream>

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

// This suffix makes the ranks' calls differ if one passes a CPU tensor, which goes over Gloo, and
// another a tpu tensor. The ranks then raise instead of hanging.
constexpr const char* kOnDevice = " on the device";

DataRef Launch(const DeviceState::Access& state, const pjrt::Executable& executable,
               const DataRef& input, const Type& result_type,
               const execute::Peers* peers = nullptr) {
  auto outcome = state->executor().Launch(executable, input, result_type, peers);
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
    flatten = cache::GetOrCompile(text, Hash().Add(text), {state->memory().ids()[0]},
                                  {"flattening for a collective"});
  });
  return Launch(state, *flatten, data, TypeOf(vector));
}

bool HasEnded(c10::DeviceIndex device, tape::Ticket ticket, const execute::Deadline& deadline) {
  if (DeviceState::Lock(device)->executor().HasFinished(tape::Work::Of(ticket))) return true;
  TORCH_CHECK_WITH(DistBackendError, Clock::now() < deadline.time, deadline.message);
  return false;
}

class XlaTransport final : public Transport {
 public:
  explicit XlaTransport(Hosts hosts) : hosts_(std::move(hosts)), members_(hosts_.size()) {}

  Tensor Run(const Collective& collective, const Tensor& vector) override {
    return RunAmong(Range(0, hosts_.size()), collective, vector,
                    [&](const std::string& call) { hosts_.Rendezvous(call); });
  }

  Completion TakeLatest() override { return std::exchange(latest_, {}); }

  Completion Send(const Tensor& vector, int to, int tag) override {
    Pass(vector, hosts_.rank(), to, tag);
    return TakeLatest();
  }

  Completion Receive(const Tensor& like, int from, int tag,
                     std::function<void(const Tensor&)> deliver) override {
    if (from == kAnyRank) from = FindSender(tag);
    deliver(Pass(at::zeros_like(like), from, hosts_.rank(), tag));
    return {TakeLatest().has_ended, [from] { return from; }};
  }

 private:
  // What each rank tells the others, once.
  struct Member {
    int64_t device_id;
    // A random number, which tells this group from others with the same devices.
    uint64_t nonce;
  };

  static Collective SendFrom(int from, int tag) {
    return {
        .name = c10::str("send or recv with tag ", tag), .kind = Collective::kSend, .root = from};
  }

  // A send of the wrong size is found too, so that the rendezvous reports the mismatch.
  int FindSender(int tag) const {
    return hosts_.FindPeer([tag](int peer, const std::string& call) {
      return call.starts_with(SendFrom(peer, tag).name + " ") &&
             call.ends_with(c10::str(" from rank ", peer, kOnDevice));
    });
  }

  Tensor Pass(const Tensor& vector, int from, int to, int tag) {
    int peer = from == hosts_.rank() ? to : from;
    return RunAmong({from, to}, SendFrom(from, tag), vector,
                    [&](const std::string& call) { hosts_.RendezvousWith(call, peer); });
  }

  Tensor RunAmong(const Dims& ranks, const Collective& collective, const Tensor& vector,
                  const std::function<void(const std::string&)>& rendezvous) {
    Type type = TypeOf(vector);
    std::string call = collective.Describe(type) + kOnDevice;
    Announce(vector.device().index());
    // This precedes the rendezvous, so that no device waits while another rank compiles its own
    // work.
    DataRef input = vector.numel() > 0 ? Materialize(Whole(vector)) : DataRef();
    rendezvous(call);
    if (!input) return vector;

    execute::Peers peers{.launch_id = NextLaunchId(ranks)};
    cache::ExecutableRef executable = Compile(collective, type, ranks);
    Type result_type = collective.ResultType(type, std::ssize(ranks));
    Tensor result = vector.new_empty(result_type.shape);
    peers.deadline = {
        Clock::now() + hosts_.timeout(),
        c10::str(call, " on rank ", hosts_.rank(), " has not finished in ",
                 hosts_.timeout().count(),
                 " ms. Another rank may have died, and the device is waiting for it")};
    DeviceState::Access state = DeviceState::Lock(vector.device().index());
    DataRef output = Launch(state, *executable, input, result_type, &peers);
    latest_.has_ended =
        std::bind_front(HasEnded, vector.device().index(), output->ticket(), peers.deadline);
    device::StateOf(result).data = std::move(output);
    return result;
  }

  void Announce(c10::DeviceIndex device) {
    int64_t id = DeviceState::At(device).memory().ids()[0];
    std::optional<Member>& own = members_[hosts_.rank()];
    if (!own) {
      own = {id, std::random_device()()};
      hosts_.Publish("member", c10::str(own->device_id, " ", own->nonce));
    }
    TORCH_CHECK_VALUE(own->device_id == id, "rank ", hosts_.rank(),
                      " has used another device than tpu:", +device, " in this group");
  }

  const Member& MemberOf(int64_t rank) {
    std::optional<Member>& member = members_[rank];
    if (!member) {
      Member found{};
      std::istringstream(hosts_.Lookup("member", rank)) >> found.device_id >> found.nonce;
      member = found;
    }
    return *member;
  }

  // Returns a positive id that all these ranks compute alike, and that differs from call to call.
  int NextLaunchId(const Dims& ranks) {
    std::set<int64_t> sorted(ranks.begin(), ranks.end());
    Hash hash = Hash().Add(++launches_[sorted]);
    for (int64_t rank : sorted) hash.Add(MemberOf(rank).nonce);
    return static_cast<int>(Hash::Bucket()(hash) % std::numeric_limits<int>::max()) + 1;
  }

  cache::ExecutableRef Compile(const Collective& collective, const Type& type, const Dims& ranks) {
    Dims ids;
    for (int64_t rank : ranks) ids.push_back(MemberOf(rank).device_id);
    TORCH_CHECK_VALUE(std::set(ids.begin(), ids.end()).size() == ids.size(),
                      "two ranks of a group use the same device. Call torch.tpu.set_device first");
    // A plugin may wait until all of a program's devices in this process have launched it. So a
    // process with several devices compiles for the members alone, as JAX does.
    const Dims& own_ids = pjrt::client().ids();
    bool has_one_device = own_ids.front() == own_ids.back();
    Replicas replicas = Replicas::Of(ids, has_one_device ? pjrt::client().slice_ids() : ids);
    std::string text = collective.Stablehlo(type, replicas);
    return cache::GetOrCompile(text, Hash().Add(text), replicas.device_ids, {"a collective"});
  }

  Hosts hosts_;
  std::vector<std::optional<Member>> members_;
  // How many collectives each set of ranks has launched.
  std::map<std::set<int64_t>, uint64_t> launches_;
  // The device runs its programs in order, so the latest one stands for all.
  Completion latest_;
};

}  // namespace

std::unique_ptr<Transport> NewXlaTransport(Hosts hosts) {
  return std::make_unique<XlaTransport>(std::move(hosts));
}

}  // namespace torch_tpu::distributed
