#include "execute/recovery.h"

#include <algorithm>

namespace torch_tpu::execute {

Recovery::Remedy Recovery::Treat(const Step& failed, const c10::Error& error) {
  const Piece& piece = failed.piece();
  for (int slot : piece.results) values_[slot].DropBuffer();
  bool has_lost_input = LoseDonatedInputs(failed);
  has_lost_input |= LoseFailedInputs(piece);
  if (failed.program()) {
    for (int input : failed.program()->arguments) {
      has_lost_input |= values_[piece.inputs[input]].is_lost();
    }
  }
  // With less to compute or more memory, the same piece may well run.
  if (has_lost_input) return Remedy::kRetry;
  bool lacks_memory = dynamic_cast<const c10::OutOfMemoryError*>(&error) != nullptr;
  if (lacks_memory) {
    std::pair range(piece.begin, piece.end);
    bool can_wait = failed.program() && !shared_.queue.IsEmpty();
    if (can_wait && std::exchange(has_waited_, range) != range) return Remedy::kRetryLater;
    if (cache::ReleaseIdleExecutables() && failed.program()) return Remedy::kRetry;
  }

  if (piece.nodes.size() > 1) {
    if (!split_cause_) split_cause_ = error.what_without_backtrace();
    return Remedy::kHalve;
  }
  if (Unpad(piece.begin)) {
    unpadded_cause_ = error.what_without_backtrace();
    return Remedy::kRetry;
  }
  values_.outcomes.Blame(piece.nodes[0], error);
  has_blamed_ = true;
  return Remedy::kGiveUp;
}

void Recovery::BlameAllFrom(int node) {
  values_.outcomes.BlameAll(std::span(values_.recording.nodes).subspan(node),
                            std::current_exception());
  has_blamed_ = true;
}

void Recovery::Warn() const {
  if (has_blamed_) return;
  if (unpadded_cause_) {
    padding_policy::ReportPaddingFailure(*unpadded_cause_);
  } else if (split_cause_) {
    TORCH_WARN_ONCE("torch_tpu: a fused program failed and ran in parts, which is slow: ",
                    *split_cause_);
  }
}

std::exception_ptr Recovery::FailureIn(int slot) const {
  const pjrt::Buffer* buffer = values_[slot].buffer();
  return buffer ? buffer->Failure() : nullptr;
}

bool Recovery::HasUnretiredFailure(const Piece& piece) const {
  if (shared_.queue.failures() == 0) return false;
  return std::ranges::any_of(piece.inputs, [&](int slot) {
    return shared_.queue.Has(Work::Of(values_[slot].ticket())) && FailureIn(slot);
  });
}

bool Recovery::LoseFailedInputs(const Piece& piece) {
  if (shared_.queue.failures() == 0) return false;
  bool has_found = false;
  for (int slot : piece.inputs) {
    Data& input = values_[slot];
    // The queue itself gives a fault to the outputs of a failed execution. Uploads are left.
    if (shared_.queue.Has(Work::Of(input.ticket()))) continue;
    std::exception_ptr failure = FailureIn(slot);
    if (!failure) continue;
    has_found = true;
    if (const std::optional<ElementBytes>& scalar = input.on_host.scalar) {
      input.ShareContents(*shared_.upload(input.type(), scalar->data(), nullptr));
    } else {
      input.Lose(shared_.faults.Add(failure, values_.recording.thread));
    }
  }
  return has_found;
}

bool Recovery::LoseDonatedInputs(const Step& step) {
  std::vector<int> lost = step.donated_slots();
  std::ranges::copy_if(step.piece().inputs, std::back_inserter(lost), [&](int slot) {
    return values_[slot].buffer() && values_[slot].buffer()->IsDonated();
  });
  if (lost.empty()) return false;
  FaultRef fault = shared_.faults.Add(std::current_exception(), values_.recording.thread);
  for (int slot : lost) values_[slot].Lose(fault);
  return true;
}

bool Recovery::Unpad(int index) {
  Node& node = values_.recording.nodes[index];
  if (exact_nodes_.empty() || exact_nodes_[index].kernel == node.kernel) return false;
  shared_.padder.Unpad(values_.recording, node, exact_nodes_[index]);
  exact_nodes_[index] = node;
  values_.liveness.Update(values_.recording);
  return true;
}

}  // namespace torch_tpu::execute
