#include "distributed/xla_transport.h"

#include <random>
#include <set>

#include "base/bell.h"
#include "device/capture.h"
#include "device/runtime.h"
#include "device/state.h"
#include "dispatch/call_key.h"
#include "dispatch/collective.h"
#include "dispatch/record.h"
#include "distributed/link.h"
#include "trace/trace.h"

namespace torch_tpu::distributed {
namespace {

using at::Tensor;
using device::DeviceState;
using tape::CollectiveRef;
using tape::CutReason;
using Verdict = vote::Ballot::Verdict;

// This suffix makes the ranks' calls differ if one passes a CPU tensor, which goes over Gloo, and
// another a tpu tensor. The ranks then raise instead of hanging.
constexpr const char* kOnDevice = " on the device";

// The user's call that the thread is in.
struct UserCall {
  bool is_async;
  std::vector<CollectiveRef> parts;
};
thread_local UserCall* current_call = nullptr;

Bell& MeetingBell() {
  static auto& instance = *new Bell;
  return instance;
}

// All ranks run one program, so each has to know the others' groups. Those of a device mesh are
// shifted copies of one another. If the guess is wrong, the ranks' programs differ, which is safe.
Dims Tiling(const Dims& members, int64_t ranks) {
  int64_t least = std::ranges::min(members);
  std::vector<bool> is_taken(ranks);
  Dims tiling;
  bool has_own_group = false;
  for (int64_t start = 0; start < ranks; ++start) {
    if (is_taken[start]) continue;
    has_own_group |= start == least;
    for (int64_t member : members) {
      int64_t rank = start + member - least;
      if (rank >= ranks || is_taken[rank]) return {};
      is_taken[rank] = true;
      tiling.push_back(rank);
    }
  }
  return has_own_group ? tiling : Dims();
}

bool HasEnded(c10::DeviceIndex device, const CollectiveRef& call) {
  DeviceState::Access state = DeviceState::Lock(device);
  if (call->ticket == tape::kNoTicket) state->recorder().Report(CutReason::kQuery, call->thread);
  tape::Ticket ticket = call->ticket;
  // The call gets another ticket if the ranks disagree on its recording.
  if (!state->executor().HasFinished(tape::Work::Of(ticket)) || ticket != call->ticket) {
    state->executor().queue().CheckDeadline();
    return false;
  }
  if (call->fault && !call->fault->is_reported) state->Raise(call->fault);
  return true;
}

}  // namespace

XlaTransport::XlaTransport(Hosts hosts, Membership membership)
    : hosts_(std::move(hosts)),
      device_(device::CurrentDevice()),
      is_whole_job_(!membership.delegate),
      delegate_(is_whole_job_ ? ConnectToArbiter(hosts_, device_) : membership.delegate),
      ranks_(is_whole_job_ ? Range(0, hosts_.size()) : membership.ranks),
      tiling_(Tiling(ranks_, std::ssize(delegate_->world().device_ids))) {
  std::random_device entropy;
  if (hosts_.rank() == 0) hosts_.Publish("id", c10::str(entropy(), "-", entropy()));
  id_ = hosts_.Lookup("id", 0);
  dispatch::ExpectPartsByRank(hosts_.size());
}

// A device runs its work in order, and each op after those whose results it reads. So as with NCCL,
// a wait does not block.
Completion XlaTransport::Call(bool is_async, c10::function_ref<void()> run) {
  UserCall call{is_async};
  current_call = &call;
  auto end = c10::make_scope_exit([] {
    current_call = nullptr;
    dispatch::CurrentCollectiveMarks() = {};
  });
  run();
  return {[device = device::Canonical(device_), parts = call.parts] {
            return std::ranges::all_of(parts, std::bind_front(HasEnded, device));
          },
          [parts = call.parts] {
            for (const CollectiveRef& part : parts) part->is_awaited = true;
            return kAnyRank;
          }};
}

Tensor XlaTransport::Run(const Collective& collective, const Tensor& vector) {
  if (hosts_.size() == 1) return vector.clone();
  if (vector.numel() > 0) return Record(collective, vector, {});
  StartMeeting(collective.Describe(TypeOf(vector))).finish();
  return vector;
}

Completion XlaTransport::Send(const Tensor& vector, int to, int tag) {
  return Transfer(vector, hosts_.rank(), to, tag, [](const Tensor& /*copy*/) {});
}

Completion XlaTransport::Receive(const Tensor& like, int from, int tag,
                                 std::function<void(const Tensor&)> deliver) {
  if (from != kAnyRank) return Transfer(at::zeros_like(like), from, hosts_.rank(), tag, deliver);

  // The receive begins when it is first found to have a sender.
  vote::Message search{vote::Message::Kind::kSeek};
  Dims senders = hlo::OtherDims({hosts_.rank()}, hosts_.size());
  for (int64_t sender : senders)
    search.calls.push_back(PeekTransfer(static_cast<int>(sender), hosts_.rank(), tag));
  vote::BallotRef ballot = Ask(std::move(search));
  auto begun = std::make_shared<std::optional<Completion>>();
  auto begin = [=, self = shared_from_this()]() -> Completion& {
    self->Await(*ballot, "recv");
    if (!*begun)
      *begun = self->Receive(like, static_cast<int>(senders.at(ballot->serial())), tag, deliver);
    return begun->value();
  };
  return {[=] { return ballot->verdict() != Verdict::kPending && begin().has_ended(); },
          [=] { return begin().finish(); }};
}

// A transfer gets a recording of its own, so that the collectives around it can still be fused.
Completion XlaTransport::Transfer(const Tensor& vector, int from, int to, int tag,
                                  const std::function<void(const Tensor&)>& deliver) {
  Collective send{{.kind = Collective::kBroadcast},
                  c10::str("send or recv from rank ", from, " with tag ", tag)};
  // Even an empty message has to be matched.
  Tensor input = Whole(vector.numel() > 0 ? vector : vector.new_zeros({1}));
  if (vector.numel() == 0) send.name += ", empty,";
  c10::DeviceIndex device = vector.device().index();
  DeviceState::Lock(device)->recorder().Report(CutReason::kTransfer);
  Completion completion = Call(/*is_async=*/true, [&] {
    deliver(Record(send, input, NextTransfer(from, to, tag)).narrow(0, 0, vector.numel()));
  });
  DeviceState::Lock(device)->recorder().Report(CutReason::kTransfer);
  return {completion.has_ended, [from] { return from; }};
}

// With no channel, `place` stands for the group's next collective.
Tensor XlaTransport::Record(const Collective& collective, const Tensor& vector, vote::Calls place) {
  device::Capture::Forbid("A collective");
  TORCH_CHECK(!trace::Trace::Current(), "it runs a collective");
  const vote::Delegate::World& world = delegate_->world();
  int64_t id = DeviceState::At(vector.device().index()).memory().ids()[0];
  TORCH_CHECK_VALUE(
      id == world.device_ids[world.rank] && std::ranges::count(world.device_ids, id) == 1,
      "each rank needs a device of its own, and has to use that one. Call "
      "torch.tpu.set_device before init_process_group");
  Tensor input = Whole(vector);
  bool is_transfer = !place.channel.empty();
  auto call = std::make_shared<tape::CollectiveCall>(
      delegate_, is_transfer ? std::move(place) : NextOfGroup(),
      collective.Describe(TypeOf(vector), kOnDevice), hosts_.timeout(), collective);
  call->can_fuse = !is_transfer && !tiling_.empty();
  call->is_async = current_call->is_async;
  current_call->parts.push_back(call);

  const Dims& members = call->place.members;
  dispatch::CollectiveMarks& marks = dispatch::CurrentCollectiveMarks();
  marks.call = call;
  Tensor result = dispatch::Record(
      "collective", {input, int64_t{collective.kind}, int64_t{collective.reduction},
                     collective.root, call->can_fuse ? tiling_ : members, std::ssize(members)})[0];
  marks.are_detached = call->is_async;
  return result;
}

Completion XlaTransport::StartMeeting(const std::string& call) {
  if (hosts_.size() == 1) return {};
  vote::BallotRef ballot =
      Ask({.kind = vote::Message::Kind::kOffer, .calls = {NextOfGroup()}, .text = call});
  return {[ballot] { return ballot->verdict() != Verdict::kPending; },
          [=, self = shared_from_this()] {
            self->Await(*ballot, call);
            return kAnyRank;
          }};
}

// The other ranks may need this one's collectives before they can answer.
vote::BallotRef XlaTransport::Ask(vote::Message question) {
  DeviceState::Lock(device::Canonical(device_))->recorder().Report(CutReason::kHostsMeet);
  question.timeout = hosts_.timeout();
  return delegate_->Ask(std::move(question), /*takes_turn=*/false, [] { MeetingBell().Ring(); });
}

void XlaTransport::Await(vote::Ballot& ballot, const std::string& call) {
  for (int64_t rings = MeetingBell().rings(); ballot.verdict() == Verdict::kPending;
       rings = MeetingBell().rings()) {
    MeetingBell().WaitAfter(rings);
  }
  TORCH_CHECK_WITH(DistBackendError, ballot.verdict() == Verdict::kGo, call, " failed on rank ",
                   delegate_->world().rank, ", because ", ballot.reason());
}

void XlaTransport::Abort() {
  delegate_->Tell({.kind = vote::Message::Kind::kBreak,
                   .calls = {{.group = id_}},
                   .failure = c10::str("the process group has been aborted by rank ",
                                       delegate_->world().rank)});
}

void XlaTransport::Shutdown() {
  {
    DeviceState::Access state = DeviceState::Lock(device::Canonical(device_));
    if (state->recorder().HasCollectives()) state->recorder().Report(CutReason::kGroupEnds);
    // A device that is stuck must not keep the rank from leaving.
    if (is_whole_job_)
      Succeeds([&] { state->runner().Await(tape::Work::All(), tape::Progress::kLaunched); });
  }
  if (is_whole_job_) delegate_->Leave("has destroyed its process group");
}

vote::Calls XlaTransport::NextOfGroup() {
  std::scoped_lock lock(mutex_);
  return {.group = id_, .channel = id_, .members = ranks_, .first = counts_[id_]++};
}

vote::Calls XlaTransport::PeekTransfer(int from, int to, int tag) {
  std::string channel = c10::str(id_, " ", from, " to ", to, " with ", tag);
  std::scoped_lock lock(mutex_);
  return {.group = id_,
          .channel = channel,
          .members = {ranks_[from], ranks_[to]},
          .first = counts_[channel]};
}

vote::Calls XlaTransport::NextTransfer(int from, int to, int tag) {
  vote::Calls place = PeekTransfer(from, to, tag);
  std::scoped_lock lock(mutex_);
  place.first = counts_[place.channel]++;
  return place;
}

}  // namespace torch_tpu::distributed
