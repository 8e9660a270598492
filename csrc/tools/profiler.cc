#include "tools/profiler.h"

#if __has_include(<torch/csrc/profiler/standalone/privateuse1_profiler.h>)

// PyTorch hides its registry without USE_KINETO. FMT_HEADER_ONLY keeps us from linking to its fmt.
#define USE_KINETO
#define FMT_HEADER_ONLY
#include <libkineto.h>
#include <output_base.h>
#include <torch/csrc/profiler/standalone/privateuse1_profiler.h>

#include "base/mesh.h"
#include "execute/timeline.h"

namespace torch_tpu::tools {
namespace {

using libkineto::ActivityType;

// Kineto's times are those of the wall clock.
int64_t Nanoseconds(Clock::time_point time) {
  auto wall = std::chrono::system_clock::now() - (Clock::now() - time);
  return std::chrono::nanoseconds(wall.time_since_epoch()).count();
}

class Session final : public libkineto::IActivityProfilerSession {
 public:
  Session() = default;
  Session(const Session&) = delete;
  Session& operator=(const Session&) = delete;
  ~Session() override { stop(); }

  void start() override {
    is_listening_ = true;
    execute::ListenToExecutions(
        [this](const execute::Interval& execution) { executions_.push_back(execution); });
  }
  void stop() override {
    if (std::exchange(is_listening_, false)) execute::ListenToExecutions(nullptr);
  }

  // A launch is an innermost op, so the latest id is the launch's.
  void pushCorrelationId(uint64_t id) override { execute::ExecutionLabel() = id; }

  void processTrace(libkineto::ActivityLogger& /*logger*/) override {}
  void processTrace(libkineto::ActivityLogger& logger, libkineto::getLinkedActivityCallback find_op,
                    int64_t begin, int64_t /*end*/) override {
    for (const execute::Interval& execution : executions_) {
      if (Nanoseconds(execution.begin) < begin) continue;
      buffer_->emplace_activity(buffer_->span, ActivityType::CONCURRENT_KERNEL, "tpu::execution");
      libkineto::GenericTraceActivity& activity = *buffer_->activities.back();
      activity.startTime = Nanoseconds(execution.begin);
      activity.endTime =
          activity.startTime + std::chrono::nanoseconds(execution.end - execution.begin).count();
      activity.resource = execution.device;
      activity.id = static_cast<int32_t>(execution.label);
      activity.linked = find_op(activity.id);
      activity.log(logger);
    }
  }

  std::unique_ptr<libkineto::DeviceInfo> getDeviceInfo() override {
    return std::make_unique<libkineto::DeviceInfo>(0, 0, "tpu", "TPU");
  }
  std::vector<libkineto::ResourceInfo> getResourceInfos() override {
    std::set<int> devices;
    for (const execute::Interval& execution : executions_) devices.insert(execution.device);
    std::vector<libkineto::ResourceInfo> rows;
    rows.reserve(devices.size());
    std::string chips = IsOnMesh() ? " (mesh " + mesh().Spelling() + ")" : "";
    for (int device : devices)
      rows.push_back({device, device, 0, "tpu:" + std::to_string(device) + chips});
    return rows;
  }
  std::unique_ptr<libkineto::CpuTraceBuffer> getTraceBuffer() override {
    return std::move(buffer_);
  }
  std::vector<std::string> errors() override { return {}; }

 private:
  bool is_listening_ = false;
  std::vector<execute::Interval> executions_;
  std::unique_ptr<libkineto::CpuTraceBuffer> buffer_ =
      std::make_unique<libkineto::CpuTraceBuffer>();
};

class Profiler final : public libkineto::IActivityProfiler {
 public:
  const std::string& name() const override { return name_; }
  const std::set<ActivityType>& availableActivities() const override { return kinds_; }

  std::unique_ptr<libkineto::IActivityProfilerSession> configure(
      const std::set<ActivityType>& wanted, const libkineto::Config& /*config*/) override {
    return wanted.contains(ActivityType::CONCURRENT_KERNEL) ? std::make_unique<Session>() : nullptr;
  }
  std::unique_ptr<libkineto::IActivityProfilerSession> configure(
      int64_t /*begin*/, int64_t /*duration*/, const std::set<ActivityType>& wanted,
      const libkineto::Config& config) override {
    return configure(wanted, config);
  }

 private:
  std::string name_ = "tpu";
  std::set<ActivityType> kinds_ = {ActivityType::CONCURRENT_KERNEL};
};

}  // namespace

void RegisterProfiler() {
  torch::profiler::impl::PrivateUse1ProfilerRegistry::instance().registerFactory(
      [] { return std::make_unique<Profiler>(); });
}

}  // namespace torch_tpu::tools

#else

// This release of PyTorch takes no events from a device. Those of the host still show.
void torch_tpu::tools::RegisterProfiler() {}

#endif
