#include "tools/planner.h"

#include <c10/util/ScopeExit.h>

#include "base/activity.h"
#include "execute/donation.h"
#include "sharding/defaults.h"

namespace torch_tpu::tools {
namespace {

using tape::Data;
using tape::DataRef;
using tape::Recording;

// Token ids and masks can be long. More than a few floats are weights or activations.
bool IsSmall(const Type& type) {
  return type.bytes() <=
         (c10::isIntegralType(type.dtype, /*includeBool=*/true) ? 16 << 20 : 4 << 10);
}

// Integers become zero, which is a valid index. Floats become one, which can be divided by.
void MakeUp(const Type& type, void* host) {
  ElementBytes element = Encode(!c10::isIntegralType(type.dtype, /*includeBool=*/true), type.dtype);
  auto width = static_cast<int64_t>(c10::elementSize(type.dtype));
  for (int64_t at = 0, end = type.bytes(); at < end; at += width) {
    std::memcpy(static_cast<char*>(host) + at, element.data(), width);
  }
}

}  // namespace

// The planner counts each of its fake buffers for as long as the buffer lives.
class Planner::Buffer final : public tape::FakeBuffer {
 public:
  Buffer(std::shared_ptr<Planner> planner, Type type, Value value)
      : planner_(std::move(planner)), type_(std::move(type)), value_(std::move(value)) {
    planner_->Adjust(type_, 1);
  }
  Buffer(const Buffer&) = delete;
  Buffer& operator=(const Buffer&) = delete;
  ~Buffer() override { planner_->Adjust(type_, -1); }

  const Value& value() const { return value_; }

 private:
  std::shared_ptr<Planner> planner_;
  Type type_;
  Value value_;
};

const Planner::Value& Planner::ValueOf(const Data& planned) {
  return static_cast<const Buffer&>(*planned.As<Data::Planned>()->buffer).value();
}

void Planner::GiveFakeBuffer(Data& data, Value value) {
  data.Become(Data::Planned{
      std::make_shared<Buffer>(shared_from_this(), data.shard_type(), std::move(value))});
}

DataRef Planner::Fake(const Type& type, const Sharding& sharding, const DataRef& real) {
  DataRef data = Data::New(type);
  data->SetSharding(sharding);
  GiveFakeBuffer(*data, {IsSmall(type) ? real : DataRef()});
  return data;
}

void Planner::Submit(Recording recording, tape::Discarded /*discarded*/) {
  tape::Liveness liveness(recording);
  liveness.Start(recording);
  std::vector<Value> values;
  values.reserve(recording.slots.size());
  for (const DataRef& data : recording.slots) {
    // Only runtime scalars have real buffers.
    values.push_back(data->As<Data::Planned>() ? ValueOf(*data)
                                               : Value{data->buffer() ? data : DataRef()});
  }
  // Whatever happens, no tensor may be left with nothing.
  auto finish = c10::make_scope_exit([&] {
    for (int slot = 0; slot < std::ssize(values); ++slot) {
      Data& data = *recording.slots[slot];
      if (liveness.Outlasts(slot) && data.As<Data::Unwritten>()) GiveFakeBuffer(data, values[slot]);
    }
  });
  RecordSmallOps(recording, values);
  std::vector<tape::Piece> pieces = tape::PiecesOf(recording, recording.ends);
  if (IsOnMesh()) {
    pieces = executor_.partitioner().FitToChips(recording, liveness, std::move(pieces),
                                                capacity_bytes_ / mesh().size());
  }
  for (const tape::Piece& piece : pieces) {
    AddLaunch(recording, liveness, piece);
    for (int slot : piece.results) {
      if (liveness.IsNeededFrom(slot, piece.end))
        GiveFakeBuffer(*recording.slots[slot], values[slot]);
    }
    for (int slot : piece.inputs) {
      Data& input = *recording.slots[slot];
      bool is_done = !liveness.IsNeededFrom(slot, piece.end);
      if (is_done && input.As<Data::Planned>()) input.Become(Data::Unwritten());
    }
  }
}

void Planner::AddLaunch(const Recording& recording, const tape::Liveness& liveness,
                        const tape::Piece& piece) {
  execute::Demand demand = execute::Demand::Of(piece, liveness);
  if (demand.IsEmpty()) return;
  executor_.partitioner().Place(recording, piece, demand);
  execute::Partitioner::Settle(recording, piece, demand);
  Launch launch{.before = Count()};
  for (const tape::Node& node : piece.nodes) hlo::CountFlops(node.kernel->body, launch.flops);

  auto [program, stablehlo] = execute::Assemble(recording, piece, demand);
  auto type_of = [&](int slot) { return recording.slots[slot]->shard_type(); };
  for (int input : program.arguments) ++launch.arguments[type_of(piece.inputs[input])];
  for (int output : program.outputs) ++launch.added[type_of(piece.results[output])];
  for (int slot : execute::ChooseDonation(recording, liveness, piece, program).slots) {
    --launch.added[type_of(slot)];
  }
  auto [entry, is_new] = program_indices_.try_emplace(program.text_hash, programs_.size());
  if (is_new) programs_.push_back(std::move(stablehlo));
  launch.program = entry->second;
  launches_.push_back(std::move(launch));
}

void Planner::RecordSmallOps(const Recording& recording, std::vector<Value>& values) {
  auto is_small = [&](int slot) { return IsSmall(recording.slots[slot]->type()); };
  for (const tape::Node& node : recording.nodes) {
    if (!std::ranges::all_of(recording.OperandsOf(node), is_small) ||
        !std::ranges::all_of(node.results(), is_small)) {
      continue;
    }
    std::vector<tape::Op::Operand> operands;
    bool is_made_up = false;
    for (int slot : recording.OperandsOf(node)) {
      Value& value = values[slot];
      if (!value.data) {
        const Type& type = recording.slots[slot]->type();
        std::vector<char> host(type.bytes());
        MakeUp(type, host.data());
        value = {executor_.UploadUnderLock(type, host.data()), /*is_made_up=*/true};
      }
      operands.push_back({value.data.get(), /*is_scalar=*/value.data == recording.slots[slot]});
      is_made_up |= value.is_made_up;
    }
    int slot = node.first_result;
    for (const DataRef& result : small_ops_.Append({node.kernel, operands})) {
      values[slot++] = {result, is_made_up};
    }
  }
}

DataRef Planner::Upload(const Type& type, const Sharding& sharding, const tape::HostArray& host) {
  return Fake(type, sharding,
              IsSmall(type) ? executor_.UploadUnderLock(type, host.data) : DataRef());
}

tape::FaultRef Planner::Download(const DataRef& data, const tape::HostArray& host) {
  if (data->is_lost()) return data->FaultFor(tape::CurrentThread());
  // The plan may end while the executor waits.
  std::shared_ptr<Planner> keep_alive = shared_from_this();
  auto [value, is_made_up] = ValueOf(*data);
  if (value && value->As<Data::Recorded>()) {
    executor_.Submit(small_ops_.Cut(small_ops_.size()), tape::Discarded::kSkipped);
  }
  // A value has a fault if its op cannot run here, as a kernel for TPUs only cannot.
  bool is_known = value && !executor_.Download(value, {host.data});
  if (!is_known) MakeUp(data->type(), host.data);
  if (!is_known || is_made_up) {
    Journal::Add("tpu::made-up read", {.detail = Spelling(data->type()), .site = CurrentSite()});
  }
  return nullptr;
}

DataRef Planner::Retype(const DataRef& data, const Type& type) {
  DataRef untyped = ValueOf(*data).data;
  Sharding sharding = sharding::DefaultFor(type.shape);
  if (!untyped) return Fake(type, sharding, {});
  std::shared_ptr<Planner> keep_alive = shared_from_this();
  DataRef typed = executor_.Retype(untyped, type);
  DataRef fake = Fake(type, sharding, typed);
  fake->on_host.value = typed->on_host.value;
  return fake;
}

MemoryInfo Planner::Memory(int64_t allocated_bytes) const {
  return {std::max<int64_t>(capacity_bytes_ - allocated_bytes, 0), capacity_bytes_};
}

Planner::Census Planner::Count() const {
  std::scoped_lock lock(census_mutex_);
  return census_;
}

void Planner::Adjust(const Type& type, int64_t change) {
  std::scoped_lock lock(census_mutex_);
  census_[type] += change;
  if (census_[type] == 0) census_.erase(type);
}

}  // namespace torch_tpu::tools
