#include "distributed/link.h"

#include <c10/util/thread_name.h>

#include <random>
#include <set>
#include <thread>

#include "device/state.h"
#include "pjrt/client.h"
#include "vote/arbiter.h"

namespace torch_tpu::distributed {
namespace {

using vote::Message;
using Kind = Message::Kind;
using GlooRef = c10::intrusive_ptr<c10d::Backend>;

// A listener has no timeout, because a timeout closes all of Gloo's connections.
constexpr std::chrono::hours kForever(24 * 365 * 10);

// Gloo accepts a message that is shorter than the receiver's buffer. A zero ends the text.
WorkRef StartSending(const GlooRef& gloo, int to, const Message& message) {
  std::string text = message.Serialized();
  std::vector<at::Tensor> bytes = {
      at::from_blob(text.data(), {std::ssize(text) + 1}, at::kChar).clone()};
  return gloo->send(bytes, to, kArbiterTag);
}

// Passes on one rank's messages, up to one of the kind `last`. Throws if the connection is lost.
void Listen(const GlooRef& gloo, int from, Kind last, c10::function_ref<void(Message)> receive) {
  // A proposal lists the members of each of its groups.
  const int64_t longest = 64 * (256 + int64_t{gloo->getSize()} * 8);
  std::vector<at::Tensor> bytes = {at::empty({longest}, at::kChar)};
  for (bool is_last = false; !is_last;) {
    gloo->recv(bytes, from, kArbiterTag)->wait(kForever);
    Message message = Message::Parse(static_cast<const char*>(bytes[0].const_data_ptr()));
    is_last = message.kind == last;
    receive(std::move(message));
  }
}

// The arbiter with its threads: one that listens to each other rank, and one for its clock. A
// listener also learns at once that its rank has died.
class ArbiterHost : public std::enable_shared_from_this<ArbiterHost> {
 public:
  ArbiterHost(GlooRef gloo, const vote::DelegateRef& own)
      : gloo_(std::move(gloo)), own_(own), arbiter_(std::bind_front(&ArbiterHost::Send, this)) {}

  void Start() {
    for (int rank = 1; rank < gloo_->getSize(); ++rank) {
      std::thread(&ArbiterHost::Serve, shared_from_this(), rank).detach();
    }
    std::thread(&ArbiterHost::KeepTime, shared_from_this()).detach();
  }

  void Receive(int rank, Message message) {
    std::scoped_lock lock(mutex_);
    arbiter_.Receive(rank, std::move(message), Clock::now());
    FinishSending();
  }

  bool HaveAllLeft() {
    std::scoped_lock lock(mutex_);
    return std::cmp_equal(arbiter_.departures(), gloo_->getSize());
  }

 private:
  void Serve(int rank) {
    c10::setThreadName("tpu_arbiter");
    try {
      Listen(gloo_, rank, Kind::kLeave,
             [&](Message message) { Receive(rank, std::move(message)); });
    } catch (const std::exception&) {
      Receive(rank, {.kind = Kind::kLeave, .failure = "has died"});
    }
  }

  void KeepTime() {
    while (!HaveAllLeft()) {
      std::this_thread::sleep_for(kBetweenInterruptChecks);
      std::scoped_lock lock(mutex_);
      arbiter_.Tick(Clock::now());
      FinishSending();
    }
  }

  // A rank that cannot be reached is reported by its listener.
  void Send(int64_t rank, const Message& message) {
    if (rank == 0) return for_own_rank_.push_back(message);
    Succeeds([&] { sending_.push_back(StartSending(gloo_, static_cast<int>(rank), message)); });
  }

  // Rank 0 hears last, because its process may end as soon as it has its answer.
  void FinishSending() {
    for (const WorkRef& work : std::exchange(sending_, {})) Succeeds([&] { work->wait(kForever); });
    vote::DelegateRef own = own_.lock();
    for (const Message& message : std::exchange(for_own_rank_, {})) {
      if (own) own->Receive(message);
    }
  }

  GlooRef gloo_;
  std::weak_ptr<vote::Delegate> own_;
  std::mutex mutex_;
  vote::Arbiter arbiter_;
  std::vector<WorkRef> sending_;
  std::vector<Message> for_own_rank_;
};

struct Links {
  std::mutex mutex;
  std::vector<vote::DelegateRef> delegates;
  // The arbiters that serve other processes, with their timeouts.
  std::vector<std::pair<std::weak_ptr<ArbiterHost>, std::chrono::milliseconds>> arbiters;
};

Links& links() {
  static auto& instance = *new Links;
  return instance;
}

vote::Delegate::World MeetWorld(const Hosts& hosts, c10::DeviceIndex device) {
  // Each rank tells the id of its device, and a random number.
  at::Tensor own = at::tensor({pjrt::client().IdsOf(device)[0], int64_t{std::random_device()()}});
  at::Tensor all = at::empty({int64_t{hosts.size()} * 2}, at::kLong);
  hosts.Await("init_process_group", [&] { return hosts.gloo->_allgather_base(all, own); });
  const Dims& own_ids = pjrt::client().ids();
  vote::Delegate::World world{.rank = hosts.rank(),
                              .shares_process = own_ids.front() != own_ids.back(),
                              .nonce = static_cast<uint64_t>(all[1].item<int64_t>())};
  for (int64_t rank = 0; rank < hosts.size(); ++rank)
    world.device_ids.push_back(all[2 * rank].item<int64_t>());
  return world;
}

// A listener must never wait for the device's lock, whose holder may be sending to the arbiter.
std::function<void()> Nudger(c10::DeviceIndex device) {
  return [device, is_busy = std::make_shared<std::atomic<bool>>()] {
    if (is_busy->exchange(true)) return;
    std::thread([=] {
      Succeeds([&] { device::DeviceState::Lock(device)->recorder().CutIdleCollectives(); });
      *is_busy = false;
    }).detach();
  };
}

}  // namespace

vote::DelegateRef ConnectToArbiter(const Hosts& hosts, c10::DeviceIndex device) {
  auto delegate = std::make_shared<vote::Delegate>(MeetWorld(hosts, device), Nudger(device));
  std::scoped_lock lock(links().mutex);
  std::erase_if(links().delegates, std::mem_fn(&vote::Delegate::has_left));
  links().delegates.push_back(delegate);
  if (hosts.rank() == 0) {
    auto host = std::make_shared<ArbiterHost>(hosts.gloo, delegate);
    delegate->Connect([host](const Message& message) { host->Receive(0, message); });
    host->Start();
    if (hosts.size() > 2 && !delegate->world().shares_process)
      links().arbiters.emplace_back(host, hosts.timeout());
    return delegate;
  }

  auto sending = std::make_shared<std::mutex>();
  delegate->Connect([sending, gloo = hosts.gloo](const Message& message) {
    std::scoped_lock one_at_a_time(*sending);
    StartSending(gloo, 0, message)->wait(kForever);
  });
  std::thread([delegate, gloo = hosts.gloo] {
    bool has_left = Succeeds([&] {
      Listen(gloo, 0, Kind::kFarewell, [&](const Message& answer) { delegate->Receive(answer); });
    });
    if (!has_left) delegate->Disconnect("rank 0 has died");
  }).detach();
  return delegate;
}

bool HasArbiters() {
  std::scoped_lock lock(links().mutex);
  return !links().delegates.empty();
}

void LeaveArbiters(const std::string& cause) {
  std::scoped_lock lock(links().mutex);
  for (const vote::DelegateRef& delegate : std::exchange(links().delegates, {}))
    delegate->Leave(cause);
}

void AwaitOtherRanks() {
  std::scoped_lock lock(links().mutex);
  for (const auto& [weak, timeout] : std::exchange(links().arbiters, {})) {
    std::shared_ptr<ArbiterHost> host = weak.lock();
    for (auto deadline = Clock::now() + timeout;
         host && !host->HaveAllLeft() && Clock::now() < deadline;) {
      std::this_thread::sleep_for(std::chrono::milliseconds(5));
      interpreter().check_interrupt();
    }
  }
}

}  // namespace torch_tpu::distributed
