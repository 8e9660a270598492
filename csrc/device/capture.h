#pragma once

#include <ATen/core/Tensor.h>

#include <map>

#include "device/generator.h"
#include "device/script.h"
#include "tape/tape.h"

namespace torch_tpu::device {

// Takes one thread's ops in the place of its tape, while a graph is being captured. Nothing runs,
// and at the end every tensor and generator is as it was before.
//
// The capture has arrays of its own, which stand for whatever the storages will hold at a replay.
// Call every method but the static ones with the device's lock held.
class Capture {
 public:
  explicit Capture(c10::DeviceIndex device) : device_(device) {}

  // The calling thread's capture, or null.
  static Capture*& Current();
  // During a capture, spoils the capture and throws an error that names the `action`.
  static void Forbid(const char* action);

  c10::DeviceIndex device() const { return device_; }

  // Call it for each of a call's tensors, before the call is lowered.
  void Touch(const at::Tensor& tensor);
  tape::Data* Read(const at::Tensor& tensor);
  // Returns the arrays that stand for the seed and the offset of a random op.
  std::pair<tape::DataRef, tape::DataRef> Draw(const at::Generator& generator,
                                               StreamPosition position, int64_t draws);
  // `destinations` has a tensor for each of the op's results.
  void Append(const tape::Op& op, std::span<const at::Tensor* const> destinations);

  // Ends the capture, and puts the tensors and generators back.
  void Restore();
  // Call it after `Restore`. It needs no lock. Returns null if the capture has been spoiled.
  std::unique_ptr<Script> Finish() &&;

 private:
  // What the capture knows of a storage.
  struct Place {
    c10::weak_intrusive_ptr<c10::StorageImpl> storage;
    // Keeps a storage alive that had contents before the capture.
    c10::Storage kept;
    // What the storage held before the capture, and what it holds meanwhile for others to see.
    tape::DataRef original;
    tape::DataRef shown;
    // The capture's arrays for the contents: at a replay's start, and now.
    tape::DataRef first;
    tape::DataRef latest;
  };
  struct Write {
    Place* place;
    tape::DataRef before;
    tape::DataRef after;
  };
  struct Section {
    tape::Recording recording;
    std::vector<Write> writes;
  };
  struct Stream {
    at::Generator generator;
    StreamPosition start;
    int64_t draws = 0;
    tape::DataRef seed;
    // By their distance from the start.
    std::map<int64_t, tape::DataRef> offsets;
  };
  class Writer;

  Place& PlaceOf(const c10::Storage& storage);
  void Show(Place& place, const c10::Storage& storage, const Type& type);
  void EndSection();

  c10::DeviceIndex device_;
  bool is_spoiled_ = false;
  tape::Tape tape_{tape::kNoThread};
  std::unordered_map<const c10::StorageImpl*, Place> places_;
  std::vector<Stream> streams_;
  std::vector<Section> sections_;
  // The writes of the section that is still on the tape, and the index of each by its place.
  std::vector<Write> writes_;
  std::unordered_map<const Place*, size_t> write_indices_;
};

}  // namespace torch_tpu::device
