#include "execute/lone_collective.h"

#include "hlo/function.h"
#include "pjrt/client.h"

namespace torch_tpu::execute {
namespace {

Type VectorOf(const Type& type) { return {{Product(type.shape)}, type.dtype}; }

// As in Google's own backends, the program has a replica on every device of the slice, even though
// only the members launch it. If the slice does not divide into groups of their number, the program
// is for them alone.
std::pair<std::string, Dims> ProgramOf(const CollectiveCall& call, const Type& input) {
  const vote::Delegate::World& world = call.delegate->world();
  Dims member_ids = hlo::Pick(world.device_ids, call.place.members);
  Dims device_ids = pjrt::client().slice_ids();
  if (world.shares_process || device_ids.size() % member_ids.size() != 0) device_ids = member_ids;
  std::ranges::sort(device_ids);

  hlo::ReplicaGroups groups(1);
  for (int64_t id : member_ids)
    groups[0].push_back(std::ranges::find(device_ids, id) - device_ids.begin());
  for (int64_t replica : hlo::OtherDims(groups[0], std::ssize(device_ids))) {
    if (groups.back().size() == member_ids.size()) groups.emplace_back();
    groups.back().push_back(replica);
  }
  // Groups that divide the slice in the same way then share one program.
  std::ranges::sort(groups);

  hlo::Function function;
  hlo::Value result = call.collective.Emit(function.AddParameter({input}), groups);
  return {"func.func @main" + function.Finish({result}).text, device_ids};
}

}  // namespace

LoneCollective::LoneCollective(Shared& shared, Recording recording)
    : shared_(shared),
      recording_(std::move(recording)),
      call_(*recording_.nodes[0].collective),
      input_(recording_.slots[recording_.operands[0]]),
      output_(recording_.slots[recording_.nodes[0].first_result]) {}

Obstacle LoneCollective::Advance() {
  using enum vote::Ballot::Verdict;
  try {
    if (Obstacle obstacle = ballot_ ? Obstacle::kNone : Prepare(); obstacle != Obstacle::kNone)
      return obstacle;
    if (output_->is_lost()) return Obstacle::kNone;
    vote::Ballot::Verdict verdict = ballot_->verdict();
    TORCH_CHECK_WITH(DistBackendError, verdict != kRefused, call_.description, " failed on rank ",
                     call_.delegate->world().rank, ", because ", ballot_->reason());
    return verdict == kGo && ballot_->IsItsTurn() ? Launch() : Obstacle::kPeers;
  } catch (const c10::Error& error) {
    if (!ballot_) Offer(error.msg());
    if (ballot_->verdict() == kGo) ballot_->Abandon(error.msg());
    Fail(shared_.faults.Add(std::current_exception(), recording_.thread));
    return Obstacle::kNone;
  }
}

Obstacle LoneCollective::Prepare() {
  if (FaultRef fault = input_->FaultFor(recording_.thread)) {
    Offer(fault->Message());
    Fail(fault);
    return Obstacle::kNone;
  }
  Type type = VectorOf(input_->type());
  if (input_->buffer_type() != type || input_->padding()) {
    if (Obstacle obstacle = Flatten(); obstacle != Obstacle::kNone) return obstacle;
  }
  // No device is to wait while this rank compiles.
  if (!Compile([&] { return ProgramOf(call_, type); }, "a collective")) return Obstacle::kCompiler;
  Offer("");
  return Obstacle::kNone;
}

// The shape that an array is stored in, and its padding, depend on what each rank did before.
Obstacle LoneCollective::Flatten() {
  auto program = [&] {
    hlo::Function function;
    hlo::Value buffer = function.AddParameter({input_->buffer_type()});
    hlo::Value flat = padding::FlattenWithoutPadding(buffer, input_->padding());
    return std::pair("func.func @main" + function.Finish({flat}).text,
                     Dims{shared_.memory.ids()[0]});
  };
  if (!Compile(program, "flattening for a collective")) return Obstacle::kCompiler;
  if (shared_.queue.IsFull()) return Obstacle::kDevice;
  DataRef flat = Data::New(VectorOf(input_->type()));
  Run(*flat, /*launch_id=*/0)->outputs.emplace_back(flat, DataRef());
  input_ = std::move(flat);
  compilation_ = nullptr;
  return Obstacle::kNone;
}

bool LoneCollective::Compile(c10::function_ref<std::pair<std::string, Dims>()> text_and_devices,
                             const char* why) {
  if (!compilation_) {
    auto [text, device_ids] = text_and_devices();
    Hash text_hash = Hash().Add(text);
    compilation_ =
        std::make_shared<Compilation>(Assembly{{.text_hash = text_hash}, std::move(text)},
                                      device_ids, Note{why}, recording_.nodes[0].site);
    compilation_->outcome.executable = cache::Find(text_hash, device_ids);
  }
  if (compilation_->outcome.error) std::rethrow_exception(compilation_->outcome.error);
  return compilation_->is_done();
}

Obstacle LoneCollective::Launch() {
  if (shared_.queue.IsFull()) return Obstacle::kDevice;
  if (FaultRef fault = input_->FaultFor(recording_.thread)) {
    ballot_->Abandon(fault->Message());
    Fail(fault);
    return Obstacle::kNone;
  }
  ExecutionRef execution = Run(*output_, ballot_->LaunchId(0));
  execution->outputs.emplace_back(output_, DataRef());
  execution->ballot = ballot_;
  ballot_->EndTurn();
  return Obstacle::kNone;
}

ExecutionRef LoneCollective::Run(Data& result, int launch_id) {
  Span span("tpu::launch");
  auto [buffers, execution] =
      shared_.queue.Launch(*compilation_->outcome.executable,
                           {.ticket = recording_.ticket,
                            .thread = recording_.thread,
                            .call = {.arguments = {input_->buffer()}, .launch_id = launch_id},
                            .new_bytes = result.type().bytes()});
  shared_.memory.Attach(result, std::move(buffers[0]));
  return execution;
}

void LoneCollective::Offer(const std::string& failure) {
  ballot_ = call_.delegate->Ask({.kind = vote::Message::Kind::kOffer,
                                 .calls = {call_.place},
                                 .text = call_.description,
                                 .failure = failure,
                                 .timeout = call_.timeout},
                                /*takes_turn=*/true, shared_.NewsBell());
}

void LoneCollective::Fail(const FaultRef& fault) {
  output_->Lose(fault);
  call_.fault = fault;
}

}  // namespace torch_tpu::execute
