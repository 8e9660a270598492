#pragma once

#include <map>
#include <mutex>

#include "hlo/flops.h"
#include "tape/recording.h"

namespace torch_tpu::graph {

class Planner;
class Tape;

// What a planned array has in the place of a buffer. Its planner counts it while it lives.
struct StandIn {
  struct Value {
    // Null if it is unknown.
    DataRef data;
    bool is_made_up = false;
  };

  StandIn(std::shared_ptr<Planner> planner, Type type, Value value);
  StandIn(const StandIn&) = delete;
  StandIn& operator=(const StandIn&) = delete;
  ~StandIn();

  std::shared_ptr<Planner> planner;
  Type type;
  Value value;
};

// Takes the executor's place within `torch.tpu.plan`. It lists the programs that would run and the
// arrays that would exist, for the TPU compiler to be asked about afterwards.
//
// Programs branch on masks and lengths, so ops on small arrays also go on a tape of its own. That
// runs only if one of them is read.
class Planner : public std::enable_shared_from_this<Planner> {
 public:
  using Census = std::map<Type, int64_t>;

  struct Launch {
    // An index into `programs`.
    size_t program;
    // The arrays that exist before it, those among them that it reads, and its new ones.
    Census before;
    Census arguments;
    Census added;
    hlo::Flops flops;
  };

  Planner(int device, std::string chip, int64_t capacity_bytes);
  Planner(const Planner&) = delete;
  Planner& operator=(const Planner&) = delete;
  ~Planner();

  // Either keeps the value only if it is small. `real` may be null.
  DataRef StandInFor(const Type& type, const DataRef& real);
  DataRef Upload(const Type& type, const void* host);

  // These two need the lock of the device's tape.
  void Run(const Recording& recording);
  void Read(const Data& data, void* host);

  Census Count() const;
  const std::vector<std::string>& programs() const { return programs_; }
  const std::vector<Launch>& launches() const { return launches_; }
  const std::string& chip() const { return chip_; }
  int64_t capacity_bytes() const { return capacity_bytes_; }

 private:
  friend StandIn;

  void AddLaunch(const Recording& recording);
  // Fills in the `values` of the slots that it can.
  void RecordSmallOps(const Recording& recording, std::vector<StandIn::Value>& values);
  void Adjust(const Type& type, int64_t change);

  int device_;
  std::string chip_;
  int64_t capacity_bytes_;
  std::unique_ptr<Tape> small_ops_;
  std::vector<std::string> programs_;
  std::unordered_map<Hash, size_t, Hash::Bucket> program_numbers_;
  std::vector<Launch> launches_;

  // Tensors die on any thread.
  mutable std::mutex census_mutex_;
  Census census_;
};

}  // namespace torch_tpu::graph
