#include "tools/planner.h"

#include <c10/util/ScopeExit.h>

#include <ranges>

#include "base/activity.h"
#include "tape/tape.h"

namespace torch_tpu::graph {
namespace {

// Token ids and masks can be long. Floats beyond a few are weights or activations.
bool IsSmall(const Type& type) {
  return type.bytes() <=
         (c10::isIntegralType(type.dtype, /*includeBool=*/true) ? 16 << 20 : 4 << 10);
}

// Zero is a valid index and no flag, and one is a loss that can be divided by.
void MakeUp(const Type& type, void* host) {
  ElementBytes element = Encode(!c10::isIntegralType(type.dtype, /*includeBool=*/true), type.dtype);
  auto width = static_cast<int64_t>(c10::elementSize(type.dtype));
  for (int64_t at = 0, end = type.bytes(); at < end; at += width)
    std::memcpy(static_cast<char*>(host) + at, element.data(), width);
}

DataRef MadeUp(int device, const Type& type) {
  std::vector<char> host(type.bytes());
  MakeUp(type, host.data());
  return Upload(device, type, host.data());
}

}  // namespace

StandIn::StandIn(std::shared_ptr<Planner> planner, Type type, Value value)
    : planner(std::move(planner)), type(std::move(type)), value(std::move(value)) {
  this->planner->Adjust(this->type, 1);
}

StandIn::~StandIn() { planner->Adjust(type, -1); }

Planner::Planner(int device, std::string chip, int64_t capacity_bytes)
    : device_(device),
      chip_(std::move(chip)),
      capacity_bytes_(capacity_bytes),
      small_ops_(std::make_unique<Tape>(device)) {}

Planner::~Planner() = default;

DataRef Planner::StandInFor(const Type& type, const DataRef& real) {
  auto data = c10::make_intrusive<Data>(device_, std::make_shared<Type>(type));
  data->stand_in = std::make_shared<StandIn>(shared_from_this(), type,
                                             StandIn::Value{IsSmall(type) ? real : DataRef()});
  return data;
}

DataRef Planner::Upload(const Type& type, const void* host) {
  return StandInFor(type, IsSmall(type) ? graph::Upload(device_, type, host) : DataRef());
}

void Planner::Run(const Recording& recording) {
  std::vector<StandIn::Value> values;
  values.reserve(recording.slots.size());
  // Only numbers have buffers.
  for (const DataRef& data : recording.slots)
    values.push_back(data->stand_in ? data->stand_in->value
                                    : StandIn::Value{data->buffer() ? data : DataRef()});
  // Whatever happens, no tensor may be left with nothing.
  auto finish = c10::make_scope_exit([&] {
    for (size_t slot = 0; slot < values.size(); ++slot) {
      const DataRef& data = recording.slots[slot];
      if (IsLive(data) && !data->IsResident() && !data->is_lost())
        data->stand_in = std::make_shared<StandIn>(shared_from_this(), data->type(), values[slot]);
    }
  });
  AddLaunch(recording);
  RecordSmallOps(recording, values);
}

void Planner::AddLaunch(const Recording& recording) {
  Piece piece(recording, 0, static_cast<int>(recording.nodes.size()));
  auto is_held = [&](int slot) { return IsLive(recording.slots[slot]); };
  Demand demand;
  Launch launch{.before = Count()};
  std::ranges::transform(piece.results, std::back_inserter(demand.results), is_held);
  for (const Node& node : piece.nodes) {
    demand.checks.push_back(node.checks_on_device);
    hlo::CountFlops(node.kernel->body, launch.flops);
  }
  if (demand.IsEmpty()) return;

  auto [program, stablehlo] = Assemble(recording, piece, demand);
  for (int input : program.arguments)
    ++launch.arguments[recording.slots[piece.inputs[input]]->type()];
  for (int output : program.outputs) ++launch.added[recording.slots[piece.results[output]]->type()];
  for (int argument : program.donated) {
    int slot = piece.inputs[program.arguments[argument]];
    if (!is_held(slot)) --launch.added[recording.slots[slot]->type()];
  }
  auto [number, is_new] = program_numbers_.try_emplace(program.text_hash, programs_.size());
  if (is_new) programs_.push_back(std::move(stablehlo));
  launch.program = number->second;
  launches_.push_back(std::move(launch));
}

void Planner::RecordSmallOps(const Recording& recording, std::vector<StandIn::Value>& values) {
  auto is_small = [&](int slot) { return IsSmall(recording.slots[slot]->type()); };
  for (const Node& node : recording.nodes) {
    if (!std::ranges::all_of(recording.OperandsOf(node), is_small) ||
        !std::ranges::all_of(node.results(), is_small))
      continue;
    std::vector<Tape::Operand> operands;
    bool is_made_up = false;
    for (int slot : recording.OperandsOf(node)) {
      StandIn::Value& value = values[slot];
      if (!value.data) value = {MadeUp(device_, recording.slots[slot]->type()), true};
      operands.push_back({value.data.get(), /*is_scalar=*/value.data == recording.slots[slot]});
      is_made_up |= value.is_made_up;
    }
    for (int slot = node.first_result;
         const DataRef& result : small_ops_->Append({node.kernel, operands}))
      values[slot++] = {result, is_made_up};
  }
}

void Planner::Read(const Data& data, void* host) {
  const auto& [value, is_made_up] = data.stand_in->value;
  // A value stays without a buffer if its op fails here, as a kernel for TPUs only does.
  if (value) small_ops_->Settle("a plan reads a small tensor");
  bool is_known = value && value->buffer();
  if (is_known) {
    value->Download(host);
  } else {
    MakeUp(data.type(), host);
  }
  if (!is_known || is_made_up)
    Journal::Add("tpu::made-up read", {.detail = Spelling(data.type()), .site = CurrentSite()});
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

}  // namespace torch_tpu::graph
