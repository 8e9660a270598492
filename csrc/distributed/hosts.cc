#include "distributed/hosts.h"

#include <c10/util/ScopeExit.h>
#include <unistd.h>

#include <climits>
#include <random>
#include <set>

#include "base/hash.h"
#include "base/interpreter.h"
#include "base/metrics.h"
#include "vote/message.h"

namespace torch_tpu::distributed {
namespace {

constexpr int kGroupTag = 0, kRollCallTag = 2;
constexpr int64_t kLongestCall = 200;
constexpr const char* kAborted = "the process group has been aborted";

at::Tensor AsTensor(std::string text) {
  text.resize(kLongestCall, '\0');
  return at::from_blob(text.data(), {kLongestCall}, at::kByte).clone();
}

std::string AsText(const at::Tensor& bytes) {
  const auto* text = static_cast<const char*>(bytes.const_data_ptr());
  return {text, strnlen(text, kLongestCall)};
}

// Sends `ours` to rank `to`, and returns a tensor of the same size received from rank `from`.
at::Tensor Swap(const Hosts& hosts, const std::string& call, const at::Tensor& ours, int to,
                int from, int tag) {
  std::vector<at::Tensor> sent = {ours}, received = {at::empty_like(ours)};
  WorkRef sending;
  hosts.Await(call, [&] {
    sending = hosts.gloo->send(sent, to, tag);
    return hosts.gloo->recv(received, from, tag);
  });
  hosts.Await(call, [&] { return sending; });
  return received[0];
}

[[noreturn]] void FindMismatch(const Hosts& hosts, const std::string& call) {
  at::Tensor ours = AsTensor(call);
  at::Tensor all = at::empty({hosts.size() * kLongestCall}, at::kByte);
  hosts.Await(call, [&] { return hosts.gloo->_allgather_base(all, ours); });
  std::vector<at::Tensor> calls = all.split(kLongestCall);
  auto other = std::ranges::find_if(calls, [&](const at::Tensor& one) {
    return vote::WithoutRemark(AsText(one)) != vote::WithoutRemark(AsText(ours));
  });
  TORCH_INTERNAL_ASSERT(other != calls.end());
  C10_THROW_ERROR(DistBackendError,
                  c10::str("the ranks of a group disagree: rank ", hosts.rank(), " called ", call,
                           ", but rank ", other - calls.begin(), " called ", AsText(*other)));
}

// Two containers can have the same host name and process id, so the name has a random part too.
std::string ProcessName() {
  static const std::string random = c10::str(std::random_device()(), "-", std::random_device()());
  return c10::str(HostName(), ":", getpid(), ":", random);
}

}  // namespace

struct Hosts::State {
  std::atomic<std::chrono::milliseconds> timeout;
  std::atomic<bool> is_aborted = false;
  std::function<void(const std::string&)> meet_first;

  // Guards the members below.
  std::mutex mutex;
  // The sends and receives that threads are waiting for.
  std::set<c10d::Work*> awaited;
};

Hosts::Hosts(c10::intrusive_ptr<c10d::Backend> gloo, c10::intrusive_ptr<c10d::Store> store,
             std::chrono::milliseconds timeout)
    : gloo(std::move(gloo)), store(std::move(store)), state_(std::make_shared<State>(timeout)) {
  if (!AreSimulated()) Publish("process", ProcessName());
}

int64_t Hosts::Rendezvous(const std::string& call, int64_t number) const {
  if (AreSimulated()) return number;
  RequireNotAborted();
  if (state_->meet_first) {
    state_->meet_first(call);
  } else if (size() > 1) {
    ++metrics().host_meetings;
  }
  auto hash = static_cast<int64_t>(Hash::Bucket()(Hash().Add(vote::WithoutRemark(call))));
  // A max over (hash, ~hash) gives the max and the min of the hashes at once. They are equal only
  // if every rank made the same call. Each round doubles the number of ranks heard from.
  at::Tensor greatest = at::tensor({number, hash, ~hash});
  for (int reach = 1; reach < size(); reach *= 2) {
    int to = (rank() + reach) % size();
    int from = (rank() + size() - reach) % size();
    greatest = greatest.maximum(Swap(*this, call, greatest, to, from, kGroupTag));
  }
  const auto* found = greatest.const_data_ptr<int64_t>();
  if (found[1] != ~found[2]) FindMismatch(*this, call);
  return found[0];
}

void Hosts::MeetFirst(std::function<void(const std::string&)> meet) const {
  state_->meet_first = std::move(meet);
}

// Gloo's own monitored barrier takes its tags from a counter, so they would collide with ours.
void Hosts::RollCall(std::chrono::milliseconds patience) const {
  if (AreSimulated()) return;
  const std::string call = "monitored_barrier";
  std::vector<at::Tensor> token = {at::zeros({1})};
  if (rank() != 0) {
    Swap(*this, call, token[0], 0, 0, kRollCallTag);
    return;
  }

  // The first timeout closes all of Gloo's connections, so every receive starts before any wait.
  std::vector<WorkRef> arrivals(size());
  for (int other = 1; other < size(); ++other) {
    Succeeds([&] { arrivals[other] = gloo->recv(token, other, kRollCallTag); });
  }
  auto deadline = Clock::now() + patience;
  Dims absent;
  for (int other = 1; other < size(); ++other) {
    // Gloo takes a timeout of zero for no timeout.
    auto left = std::max(std::chrono::ceil<std::chrono::milliseconds>(deadline - Clock::now()),
                         std::chrono::milliseconds(1));
    if (!arrivals[other] || !Succeeds([&] { WaitUnlessAborted(arrivals[other], left); }))
      absent.push_back(other);
  }
  RequireNotAborted();
  TORCH_CHECK_WITH(DistBackendError, absent.empty(), call, ": the ranks ", c10::IntArrayRef(absent),
                   " have died or did not come in ", patience.count(), " ms");
  for (int other = 1; other < size(); ++other) {
    Await(call, [&] { return gloo->send(token, other, kRollCallTag); });
  }
}

WorkRef Hosts::Await(const std::string& call, const std::function<WorkRef()>& start) const {
  try {
    RequireNotAborted();
    WorkRef work = start();
    WaitUnlessAborted(work, timeout());
    return work;
  } catch (const c10::Error& error) {
    C10_THROW_ERROR(DistBackendError,
                    c10::str(call, " failed on rank ", rank(), ": ", error.msg()));
  } catch (const std::exception& error) {
    C10_THROW_ERROR(
        DistBackendError,
        c10::str(call, " failed on rank ", rank(),
                 ", because another rank has died or did not come in time: ", error.what()));
  }
}

// Gloo cannot abort a collective. But each follows a rendezvous, so no rank waits there for long.
void Hosts::WaitUnlessAborted(const WorkRef& work, std::chrono::milliseconds timeout) const {
  auto forget = c10::make_scope_exit([&] {
    std::scoped_lock lock(state_->mutex);
    state_->awaited.erase(work.get());
  });
  if (c10d::isP2POp(work->retrieveOpType())) {
    std::scoped_lock lock(state_->mutex);
    state_->awaited.insert(work.get());
  }
  RequireNotAborted();
  bool has_ended = work->wait(timeout);
  TORCH_CHECK_WITH(DistBackendError, has_ended, kAborted);
}

void Hosts::Abort() const {
  state_->is_aborted = true;
  std::scoped_lock lock(state_->mutex);
  for (c10d::Work* work : state_->awaited) work->abort();
}

void Hosts::RequireNotAborted() const {
  TORCH_CHECK_WITH(DistBackendError, !state_->is_aborted, kAborted);
}

std::chrono::milliseconds Hosts::timeout() const { return state_->timeout; }

void Hosts::SetTimeout(std::chrono::milliseconds timeout) const {
  state_->timeout = timeout;
  if (!AreSimulated()) gloo->setTimeout(timeout);
}

void Hosts::Publish(const std::string& topic, const std::string& value) const {
  store->set(c10::str(topic, "/", rank()), value);
}

std::string Hosts::Lookup(const std::string& topic, int of_rank) const {
  return store->get_to_str(c10::str(topic, "/", of_rank));
}

std::vector<std::string> Hosts::Processes() const {
  std::vector<std::string> names;
  names.reserve(size());
  for (int other = 0; other < size(); ++other) names.push_back(Lookup("process", other));
  return names;
}

bool Succeeds(const std::function<void()>& work) {
  try {
    work();
    return true;
  } catch (const std::exception&) {
    return false;
  }
}

std::string HostName() {
  std::array<char, HOST_NAME_MAX + 1> name{};
  gethostname(name.data(), HOST_NAME_MAX);
  return name.data();
}

}  // namespace torch_tpu::distributed
