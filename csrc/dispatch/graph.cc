#include "dispatch/graph.h"

#include <ATen/core/GraphImplInterface.h>

#include <fstream>

#include "device/capture.h"
#include "device/runtime.h"
#include "device/state.h"
#include "device/tensor.h"
#include "dispatch/record.h"

namespace torch_tpu::dispatch {
namespace {

using device::Capture;
using device::DeviceState;
using device::Script;
using device::StateOf;
using tape::DataRef;

// One run of a script. Its sections go on the thread's tape, as compiled graphs do.
class Replay {
 public:
  Replay(const Script& script, c10::DeviceIndex device)
      : script_(script), device_(device), arrays_(script.array_count) {}

  void Run() {
    ReadInputs();
    DeviceState::Access state = DeviceState::Lock(device_);
    for (const auto& [number, scalar] : script_.scalars) arrays_[number] = scalar;
    for (const Script::Stream& stream : script_.streams) Draw(stream, state);
    // The ops that have filled the inputs stay out of the graph's programs.
    state->recorder().Report(tape::CutReason::kReplay);
    for (const Script::Section& section : script_.sections) {
      Append(section, state);
      for (int number : section.finished) arrays_[number] = nullptr;
      state->FinishOp();
      if (section.phase == tape::Phase::kOther) {
        state->recorder().Report(tape::CutReason::kReplay);
      } else {
        state->EndPhase(tape::CutReason::kReplay, tape::CurrentThread());
      }
    }
  }

 private:
  void ReadInputs() {
    std::vector<const Script::Input*> misshapen;
    {
      DeviceState::Access state = DeviceState::Lock(device_);
      for (const Script::Input& input : script_.inputs) {
        const DataRef& data = arrays_[input.number] = StateOf(input.storage).data;
        if (!data || data->type() != input.type) misshapen.push_back(&input);
      }
    }
    for (const Script::Input* input : misshapen) arrays_[input->number] = Reshaped(*input);
  }

  // A storage's array has the shape of the latest write, which need not be the captured one.
  DataRef Reshaped(const Script::Input& input) const {
    TORCH_CHECK(std::cmp_greater_equal(input.storage.nbytes(), input.type.bytes()),
                "a tensor that the graph reads has shrunk since the capture");
    const auto& [shape, dtype] = input.type;
    at::Tensor copy = device::NewTensor(device_, dtype, shape, device::ContiguousStrides(shape));
    Record("assign_", {copy, device::SameView(copy, input.storage)});
    DeviceState::Access state = DeviceState::Lock(device_);
    DataRef data = StateOf(copy).data;
    TORCH_INTERNAL_ASSERT(data && data->type() == input.type);
    return data;
  }

  void Draw(const Script::Stream& stream, const DeviceState::Access& state) {
    auto scalar = [&](uint64_t value) {
      return state->executor().scalars().Get(Encode(value, DType::UInt64), DType::UInt64);
    };
    device::StreamPosition position = device::Reserve(stream.generator, device_, stream.draws);
    arrays_[stream.seed] = scalar(position.seed);
    for (auto [number, distance] : stream.offsets) {
      arrays_[number] = scalar(position.offset + distance);
    }
  }

  void Append(const Script::Section& section, const DeviceState::Access& state) {
    std::vector<tape::Op::Operand> operands;
    operands.reserve(section.operands.size());
    for (int number : section.operands) {
      tape::Data* data = arrays_[number].get();
      operands.push_back({data, /*is_scalar=*/data->on_host.scalar.has_value()});
    }
    std::vector<c10::Storage> storages;
    std::vector<tape::Data*> previous;
    storages.reserve(section.results.size());
    previous.reserve(section.results.size());
    for (size_t i = 0; const Script::Result& result : section.results) {
      const c10::Storage& storage = storages.emplace_back(result.storage.lock());
      tape::Data* old = storage && result.is_update ? StateOf(storage).data.get() : nullptr;
      const Type& type = *section.kernel->results[i++].type;
      previous.push_back(old && !old->is_lost() && old->type() == type ? old : nullptr);
    }

    std::span results = state->recorder().Append(
        {section.kernel, operands, previous, section.phase, section.trains});
    for (size_t i = 0; i < results.size(); ++i) {
      DataRef& array = arrays_[section.results[i].number] = DataRef::reclaim_copy(results[i]);
      if (storages[i]) StateOf(storages[i]).Write(array);
    }
  }

  const Script& script_;
  c10::DeviceIndex device_;
  std::vector<DataRef> arrays_;
};

class Graph final : public at::GraphImplInterface {
 public:
  explicit Graph(const at::GraphImplArgs& /*arguments*/) {}
  Graph(const Graph&) = delete;
  Graph& operator=(const Graph&) = delete;
  ~Graph() override {
    // A capture that another thread has left open has to stay valid for that thread.
    if (IsCapturing()) Restore();
    std::ignore = capture_.release();  // NOLINT(clang-analyzer-cplusplus.NewDeleteLeaks)
  }

  // Graphs have no memory of their own, so a pool is only a label.
  void capture_begin(at::MempoolId_t pool, at::GraphCaptureMode /*mode*/) override {
    TORCH_CHECK(!Capture::Current(), "this thread is capturing a graph already");
    TORCH_CHECK(!script_ && !capture_, "this graph has been captured. Call reset() first");
    static std::atomic<uint64_t> pools = 0;
    pool_ = pool == at::MempoolId_t() ? at::MempoolId_t(++pools, 0) : pool;
    device_ = device::CurrentDevice();
    capture_ = std::make_unique<Capture>(device_);
    Capture::Current() = capture_.get();
  }

  void capture_end() override {
    TORCH_CHECK(IsCapturing(), "this thread is not capturing this graph");
    script_ = std::move(*Restore()).Finish();
  }

  void instantiate() override { RequireScript(); }

  void replay() override {
    Capture::Forbid("Replaying a graph");
    Replay(*RequireScript(), device_).Run();
  }

  void reset() override {
    if (IsCapturing()) Restore();
    script_ = nullptr;
  }

  at::MempoolId_t pool() const override { return pool_; }

  void enable_debug_mode() override {}

  void debug_dump(const std::string& path) override {
    std::ofstream file(path);
    for (int i = 0; const Script::Section& section : RequireScript()->sections) {
      file << "func.func @section" << i++ << section.kernel->definition;
    }
    TORCH_CHECK(file.flush(), "cannot write ", path);
  }

 private:
  bool IsCapturing() const { return capture_ && capture_.get() == Capture::Current(); }

  std::unique_ptr<Capture> Restore() {
    DeviceState::Access state = DeviceState::Lock(device_);
    capture_->Restore();
    return std::move(capture_);
  }

  std::shared_ptr<const Script> RequireScript() const {
    TORCH_CHECK(script_, "this graph has not been captured, or its capture has failed");
    return script_;
  }

  c10::DeviceIndex device_ = 0;
  at::MempoolId_t pool_;
  std::unique_ptr<Capture> capture_;
  std::shared_ptr<const Script> script_;
};

}  // namespace

void RegisterGraph() {
  at::GraphImplRegistry()->Register(
      c10::DeviceTypeName(device::kTpu, /*lower_case=*/false),
      [](at::GraphImplArgs arguments) { return std::make_unique<Graph>(arguments); });
}

}  // namespace torch_tpu::dispatch
