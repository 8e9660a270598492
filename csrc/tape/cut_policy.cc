#include "tape/cut_policy.h"

namespace torch_tpu::graph {
namespace {

constexpr size_t kSoftCap = 1024;
constexpr size_t kHardCap = 4 * kSoftCap;
// The memory that dead tensors may hold on to because the tape has yet to read them.
constexpr int64_t kPinnedBytes = int64_t{256} << 20;

}  // namespace

bool CutPolicy::ShouldCutBefore(const Recording& recording, const Kernel& kernel,
                                std::span<const int> slots) {
  size_t size = recording.nodes.size();
  if (StartsIteration(recording, kernel, slots) && size >= kSoftCap) return true;
  // A loop that reads no weights still comes back to its first op.
  if (size >= kHardCap && kernel.id == recording.nodes[0].kernel->id) return true;
  return size >= kHardCap + kSoftCap || PinsTooMuch(recording);
}

void CutPolicy::NoteInput(const Recording& recording, int slot) {
  first_reader_.resize(slot + 1, kNone);
  first_reader_[slot] = static_cast<int>(recording.nodes.size());
  unexamined_bytes_ += recording.slots[slot]->type().bytes();
}

// A model's layers repeat their ops too, but only a loop repeats them on the same weights.
bool CutPolicy::StartsIteration(const Recording& recording, const Kernel& kernel,
                                std::span<const int> slots) {
  for (int slot : slots) {
    int reader = slot < std::ssize(first_reader_) ? first_reader_[slot] : kNone;
    if (reader != kNone && reader <= loop_start_ &&
        recording.nodes[reader].kernel->id == kernel.id) {
      loop_start_ = reader;
      return true;
    }
  }
  return false;
}

bool CutPolicy::PinsTooMuch(const Recording& recording) {
  if (unexamined_bytes_ < kPinnedBytes / 4) return false;
  unexamined_bytes_ = 0;

  // An input that was updated in place is not extra: its buffer will hold the new value.
  std::vector<bool> donated(recording.slots.size());
  for (const Node& node : recording.nodes) {
    for (const Kernel::Result& result : node.kernel->results) {
      if (result.reuses >= 0) donated[recording.OperandsOf(node)[result.reuses]] = true;
    }
  }
  int64_t pinned = 0;
  for (size_t slot = 0; slot < first_reader_.size(); ++slot) {
    const DataRef& data = recording.slots[slot];
    bool is_input = first_reader_[slot] != kNone;
    if (is_input && !IsLive(data) && !donated[slot]) pinned += data->type().bytes();
  }
  return pinned > kPinnedBytes;
}

}  // namespace torch_tpu::graph
