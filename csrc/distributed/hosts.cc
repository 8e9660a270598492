#include "distributed/hosts.h"

#include "base/hash.h"

namespace torch_tpu::distributed {
namespace {

constexpr int kGroupTag = 0, kPeerTag = 1;
constexpr int64_t kLongestCall = 200;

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
  c10::intrusive_ptr<c10d::Work> sending;
  hosts.Await(call, [&] {
    sending = hosts.gloo->send(sent, to, tag);
    return hosts.gloo->recv(received, from, tag);
  });
  hosts.Await(call, [&] { return sending; });
  return received[0];
}

[[noreturn]] void ThrowMismatch(int rank, const std::string& call, int other,
                                const std::string& other_call) {
  C10_THROW_ERROR(DistBackendError,
                  c10::str("the ranks of a group disagree: rank ", rank, " called ", call,
                           ", but rank ", other, " called ", other_call));
}

[[noreturn]] void FindMismatch(const Hosts& hosts, const std::string& call) {
  at::Tensor ours = AsTensor(call);
  at::Tensor all = at::empty({hosts.size() * kLongestCall}, at::kByte);
  hosts.Await(call, [&] { return hosts.gloo->_allgather_base(all, ours); });
  std::vector<at::Tensor> calls = all.split(kLongestCall);
  auto other = std::ranges::find_if_not(calls, [&](const at::Tensor& c) { return c.equal(ours); });
  TORCH_INTERNAL_ASSERT(other != calls.end());
  ThrowMismatch(hosts.rank(), call, static_cast<int>(other - calls.begin()), AsText(*other));
}

}  // namespace

int64_t Hosts::Rendezvous(const std::string& call, int64_t number) const {
  if (AreSimulated()) return number;
  auto hash = static_cast<int64_t>(Hash::Bucket()(Hash().Add(call)));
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

void Hosts::RendezvousWith(const std::string& call, int peer) const {
  std::string theirs = AsText(Swap(*this, call, AsTensor(call), peer, peer, kPeerTag));
  if (theirs != call) ThrowMismatch(rank(), call, peer, theirs);
}

void Hosts::Await(const std::string& call,
                  const std::function<c10::intrusive_ptr<c10d::Work>()>& start) const {
  try {
    start()->wait();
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

void Hosts::Publish(const std::string& topic, const std::string& value) const {
  store->set(c10::str(topic, "/", rank()), value);
}

std::string Hosts::Lookup(const std::string& topic, int of_rank) const {
  return store->get_to_str(c10::str(topic, "/", of_rank));
}

}  // namespace torch_tpu::distributed
