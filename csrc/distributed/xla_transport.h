#pragma once

#include <map>

#include "distributed/transport.h"
#include "tape/collective_call.h"

namespace torch_tpu::distributed {

// Where a process group lies within its job.
struct Membership {
  // Null for the job's first group, which then connects to an arbiter of its own.
  vote::DelegateRef delegate;
  // The job's rank of each member.
  Dims ranks;
};

// Records collectives on the tape, for a plugin that connects the devices. No call waits for
// another rank.
class XlaTransport final : public Transport, public std::enable_shared_from_this<XlaTransport> {
 public:
  XlaTransport(Hosts hosts, Membership membership);

  // Makes the collectives that `run` records parts of one call of the user's.
  Completion Call(bool is_async, c10::function_ref<void()> run);

  at::Tensor Run(const Collective& collective, const at::Tensor& vector) override;
  Completion Send(const at::Tensor& vector, int to, int tag) override;
  Completion Receive(const at::Tensor& like, int from, int tag,
                     std::function<void(const at::Tensor&)> deliver) override;

  // A meeting ends when all members have come for this call on their hosts. It counts as a
  // collective of the group, so it also shows if another member is making one on its device
  // instead.
  Completion StartMeeting(const std::string& call);
  void Abort();
  // Runs the collectives that are still on a tape, which the other ranks may need.
  void Shutdown();

  const vote::DelegateRef& delegate() const { return delegate_; }

 private:
  vote::Calls NextOfGroup();
  vote::Calls NextTransfer(int from, int to, int tag);
  // `NextTransfer` without taking the place.
  vote::Calls PeekTransfer(int from, int to, int tag);

  at::Tensor Record(const Collective& collective, const at::Tensor& vector, vote::Calls place);
  Completion Transfer(const at::Tensor& vector, int from, int to, int tag,
                      const std::function<void(const at::Tensor&)>& deliver);
  vote::BallotRef Ask(vote::Message question);
  // Blocks until the verdict is final, and throws if it is a refusal.
  void Await(vote::Ballot& ballot, const std::string& call);

  Hosts hosts_;
  c10::DeviceIndex device_;
  bool is_whole_job_;
  vote::DelegateRef delegate_;
  Dims ranks_;
  // A name that all members know, and that no other group has.
  std::string id_;
  // The groups like this one that together hold all ranks, one after another. It is empty if the
  // ranks do not divide in that way.
  Dims tiling_;

  std::mutex mutex_;
  // How many calls each channel has had.
  std::map<std::string, int64_t> counts_;
};

}  // namespace torch_tpu::distributed
