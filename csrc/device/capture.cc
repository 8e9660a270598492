#include "device/capture.h"

#include "device/state.h"
#include "device/tensor.h"
#include "tape/fuse.h"
#include "tape/parts.h"
#include "tape/update_order.h"

namespace torch_tpu::device {
namespace {

using tape::Data;
using tape::DataRef;
using tape::Phase;

// The optimizer's ops stay apart so that a failed backward pass spares the weights. Activation
// checkpointing saves memory only if each recomputation begins a program.
bool BeginsSection(Phase earlier, Phase phase) {
  return phase != earlier && (phase == Phase::kOptimizer || earlier == Phase::kOptimizer ||
                              phase == Phase::kRecomputation);
}

Phase PhaseOf(const tape::Recording& section) {
  if (section.nodes[0].phase == Phase::kOptimizer) return Phase::kOptimizer;
  auto trains = [](const tape::Node& node) { return node.phase != Phase::kOther; };
  return std::ranges::any_of(section.nodes, trains) ? Phase::kBackward : Phase::kOther;
}

tape::FaultRef NotReplayed() {
  c10::Error error("a graph that writes it has been captured, but not yet replayed");
  auto fault = std::make_shared<tape::Fault>(std::make_exception_ptr(error), tape::kNoThread);
  fault->MarkReported();
  return fault;
}

}  // namespace

// Turns a finished capture into a script. It goes backwards, to know what the later sections need.
class Capture::Writer {
 public:
  explicit Writer(Capture& capture) : capture_(capture) {}

  std::unique_ptr<Script> Write() && {
    for (Section& section : std::views::reverse(capture_.sections_)) AddSection(section);
    std::ranges::reverse(script_->sections);
    for (const auto& [key, place] : capture_.places_) {
      if (numbers_.contains(place.first.get())) AddInput(place);
    }
    for (const Stream& stream : capture_.streams_) {
      Script::Stream& added =
          script_->streams.emplace_back(stream.generator, stream.draws, NumberOf(stream.seed));
      for (const auto& [distance, offset] : stream.offsets) {
        added.offsets.emplace_back(NumberOf(offset), distance);
      }
    }
    script_->array_count = static_cast<int>(numbers_.size());
    return std::move(script_);
  }

 private:
  int NumberOf(const DataRef& data) {
    auto [entry, is_new] = numbers_.try_emplace(data.get(), numbers_.size());
    if (is_new && data->on_host.scalar) script_->scalars.emplace_back(entry->second, data);
    return entry->second;
  }

  void AddSection(Section& section) {
    tape::Recording& recording = section.recording;
    Script::Section added{.phase = PhaseOf(recording), .trains = recording.trains};
    tape::OrderUpdatesByParameter(recording);
    std::unordered_map<const Data*, int> slots;
    for (int slot = 0; const DataRef& data : recording.slots) slots[data.get()] = slot++;
    std::unordered_map<const Data*, const Capture::Write*> writes;
    for (const Capture::Write& write : section.writes) {
      if (!write.place->storage.expired()) writes[write.after.get()] = &write;
    }

    auto number_of = [&](const DataRef& data) {
      if (!numbers_.contains(data.get())) added.finished.push_back(NumberOf(data));
      return NumberOf(data);
    };
    std::vector<int> results;
    std::vector<int> replaced;
    for (const tape::Node& node : recording.nodes) {
      for (int slot : node.results()) {
        const DataRef& data = recording.slots[slot];
        auto write = writes.find(data.get());
        if (write == writes.end() && !numbers_.contains(data.get())) continue;
        Script::Result result{number_of(data),
                              c10::weak_intrusive_ptr(c10::intrusive_ptr<c10::StorageImpl>())};
        if (write != writes.end()) {
          const DataRef& before = write->second->before;
          result.storage = write->second->place->storage;
          result.is_update = slots.contains(before.get()) && before->type() == data->type();
        }
        results.push_back(slot);
        replaced.push_back(result.is_update ? slots[write->second->before.get()] : -1);
        added.results.push_back(std::move(result));
      }
    }

    tape::Fused fused = tape::Fuse(recording, results, replaced);
    if (!fused.kernel) return;
    added.kernel = std::move(fused.kernel);
    for (int slot : fused.operands) added.operands.push_back(number_of(recording.slots[slot]));
    script_->sections.push_back(std::move(added));
  }

  void AddInput(const Place& place) {
    const Type& type = place.first->type();
    c10::Storage storage(place.storage.lock());
    // A temporary tensor that was read before it was written holds nothing in particular.
    if (!storage) storage = NewStorage(capture_.device_, type.bytes());
    script_->inputs.push_back({NumberOf(place.first), std::move(storage), type});
  }

  Capture& capture_;
  std::unique_ptr<Script> script_ = std::make_unique<Script>();
  std::unordered_map<const Data*, int> numbers_;
};

Capture*& Capture::Current() {
  thread_local Capture* current = nullptr;
  return current;
}

void Capture::Forbid(const char* action) {
  if (!Current()) return;
  Current()->is_spoiled_ = true;
  TORCH_CHECK(
      false, action,
      " is not possible while a graph is being captured, because the graph's ops do not run "
      "until it is replayed, and a replay runs nothing on the host");
}

Capture::Place& Capture::PlaceOf(const c10::Storage& storage) {
  auto found = places_.find(storage.unsafeGetStorageImpl());
  if (found != places_.end()) return found->second;
  Place place{.storage = storage.getWeakStorageImpl(), .original = StateOf(storage).data};
  if (place.original) place.kept = storage;
  return places_.emplace(storage.unsafeGetStorageImpl(), std::move(place)).first->second;
}

// Later calls are lowered for the type of the storage's data, so that type has to be the right one.
void Capture::Show(Place& place, const c10::Storage& storage, const Type& type) {
  static const tape::FaultRef& fault = *new tape::FaultRef(NotReplayed());
  StateOf(storage).data = place.shown = Data::New(type, Data::Lost{fault});
}

void Capture::Touch(const at::Tensor& tensor) {
  const c10::Storage& storage = tensor.storage();
  Place& place = PlaceOf(storage);
  if (StateOf(storage).data) return;
  // A tensor that is still empty may well be filled before a replay.
  auto count = static_cast<int64_t>(storage.nbytes()) / tensor.element_size();
  if (count == 0) return;
  bool has_its_shape = FillsStorage(tensor) && tensor.is_contiguous();
  Type type{has_its_shape ? tensor.sizes().vec() : Dims{count}, StoredDType(tensor.scalar_type())};
  Show(place, storage, type);
  if (place.latest) Forbid("Freeing a storage and filling it again");
}

Data* Capture::Read(const at::Tensor& tensor) {
  Place& place = PlaceOf(tensor.storage());
  if (!place.latest) place.latest = place.first = Data::New(StateOf(tensor).data->type());
  return place.latest.get();
}

std::pair<DataRef, DataRef> Capture::Draw(const at::Generator& generator, StreamPosition position,
                                          int64_t draws) {
  const Type type{{}, DType::UInt64};
  auto stream = std::ranges::find(streams_, generator, &Stream::generator);
  if (stream == streams_.end()) {
    stream = streams_.insert(stream,
                             {.generator = generator, .start = position, .seed = Data::New(type)});
  }
  if (position.seed != stream->start.seed || position.offset < stream->start.offset) {
    Forbid("Seeding a generator");
  }
  auto distance = static_cast<int64_t>(position.offset - stream->start.offset);
  stream->draws = std::max(stream->draws, distance + draws);
  DataRef& offset = stream->offsets[distance];
  if (!offset) offset = Data::New(type);
  return {stream->seed, offset};
}

void Capture::Append(const tape::Op& op, std::span<const at::Tensor* const> destinations) {
  if (tape_.size() > 0 && BeginsSection(tape_.recording().nodes.back().phase, op.phase))
    EndSection();
  // Equal numbers share one operand here, since they stay the same from replay to replay.
  std::vector<tape::Op::Operand> operands;
  for (const tape::Op::Operand& operand : op.operands) operands.push_back({operand.data});
  std::vector<Data*> results;
  tape::ForEachPart({op.kernel, operands, {}, op.phase, op.trains}, results,
                    [&](const tape::Op& part) { return tape_.Append(part); });

  for (size_t i = 0; i < results.size(); ++i) {
    const c10::Storage& storage = destinations[i]->storage();
    Place& place = PlaceOf(storage);
    auto [entry, is_new] = write_indices_.try_emplace(&place, writes_.size());
    if (is_new) writes_.push_back({&place, place.latest});
    writes_[entry->second].after = place.latest = DataRef::reclaim_copy(results[i]);
    Show(place, storage, results[i]->type());
  }
}

void Capture::EndSection() {
  if (tape_.size() == 0) return;
  sections_.push_back({tape_.Cut(tape_.size()), std::exchange(writes_, {})});
  write_indices_.clear();
}

void Capture::Restore() {
  Current() = nullptr;
  for (auto& [key, place] : places_) {
    c10::Storage storage(place.storage.lock());
    if (!storage || !place.shown || StateOf(storage).data != place.shown) continue;
    // A tensor that only the graph writes has no value until the first replay.
    bool is_written = place.latest != place.first;
    if (place.original || place.first || !is_written) StateOf(storage).data = place.original;
  }
  for (Stream& stream : streams_) {
    std::scoped_lock lock(stream.generator.mutex());
    stream.generator.set_current_seed(stream.start.seed);
    stream.generator.set_offset(stream.start.offset);
  }
}

std::unique_ptr<Script> Capture::Finish() && {
  if (is_spoiled_) return nullptr;
  EndSection();
  return Writer(*this).Write();
}

}  // namespace torch_tpu::device
