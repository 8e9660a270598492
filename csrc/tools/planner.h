#pragma once

#include <map>
#include <mutex>

#include "execute/executor.h"
#include "hlo/flops.h"
#include "tape/liveness.h"
#include "tape/piece.h"
#include "tape/tape.h"

namespace torch_tpu::tools {

// Takes the executor's place within `torch.tpu.plan`. It lists the programs that would run and the
// arrays that would exist, so that the TPU compiler can be asked about them afterwards.
//
// Scripts branch on masks and lengths, so ops on small arrays also go on a tape of the planner's
// own. The executor runs that tape if the script reads one of those arrays.
class Planner final : public tape::Runner, public std::enable_shared_from_this<Planner> {
 public:
  // How many arrays of each type one chip has. On a mesh, these are shards.
  using Census = std::map<Type, int64_t>;

  struct Launch {
    // An index into `programs`.
    size_t program;
    // The arrays that exist before the launch, those among them that it reads, and its new ones.
    Census before;
    Census arguments;
    Census added;
    hlo::Flops flops;
  };

  // `capacity_bytes` is the memory of one chip.
  Planner(execute::Executor& executor, std::string chip, int64_t capacity_bytes)
      : executor_(executor),
        chip_(std::move(chip)),
        capacity_bytes_(capacity_bytes * mesh().size()) {}

  void Submit(tape::Recording recording, tape::Discarded discarded) override;
  void Await(const tape::Work& /*work*/, tape::Progress /*progress*/) override {}
  bool HasFinished(const tape::Work& /*work*/) override { return true; }
  bool AwaitsOutcome(const tape::Work& /*work*/) const override { return false; }

  tape::DataRef Upload(const Type& type, const Sharding& sharding,
                       const tape::HostArray& host) override;
  tape::FaultRef Download(const tape::DataRef& data, const tape::HostArray& host) override;
  tape::DataRef Receive(const tape::Data& data) override { return Fake(data.type(), {}, {}); }
  tape::DataRef Retype(const tape::DataRef& data, const Type& type) override;

  std::string DeviceName() const override { return "TPU " + chip_ + " (planned)"; }
  MemoryInfo Memory(int64_t allocated_bytes) const override;
  // A plan counts the launches of each step when that step ends.
  bool JoinsSteps() const override { return false; }
  int64_t MemoryBytes() const override { return capacity_bytes_; }
  // A plan has to get to its end, to report by how much the job is too large.
  int64_t LargestTensorBytes() const override { return std::numeric_limits<int64_t>::max(); }

  // Returns an array with a fake buffer. It keeps `real`, which may be null, only if that is small.
  tape::DataRef Fake(const Type& type, const Sharding& sharding, const tape::DataRef& real);

  Census Count() const;
  const std::vector<std::string>& programs() const { return programs_; }
  const std::vector<Launch>& launches() const { return launches_; }

 private:
  // What the planner knows of an array's elements.
  struct Value {
    // Null if the elements are unknown.
    tape::DataRef data;
    // Whether the elements follow from some that the planner had to invent.
    bool is_made_up = false;
  };
  class Buffer;

  static const Value& ValueOf(const tape::Data& planned);
  void GiveFakeBuffer(tape::Data& data, Value value);
  void AddLaunch(const tape::Recording& recording, const tape::Liveness& liveness,
                 const tape::Piece& piece);
  // Fills in the `values` of those results that follow from small arrays alone.
  void RecordSmallOps(const tape::Recording& recording, std::vector<Value>& values);
  void Adjust(const Type& type, int64_t change);

  execute::Executor& executor_;
  std::string chip_;
  int64_t capacity_bytes_;
  tape::Tape small_ops_{tape::kNoThread};
  std::vector<std::string> programs_;
  std::unordered_map<Hash, size_t, Hash::Bucket> program_indices_;
  std::vector<Launch> launches_;

  // Tensors die on any thread.
  mutable std::mutex census_mutex_;
  Census census_;
};

}  // namespace torch_tpu::tools
