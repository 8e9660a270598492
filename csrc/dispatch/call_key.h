// Completes a call's key with what its operands' storages hold, and decides which of the operands'
// offsets are part of that key.
#pragma once

#include "device/state.h"
#include "trace/signature.h"

namespace torch_tpu::dispatch {

// Which views take their offset as a runtime scalar.
enum class RuntimeOffsets : uint8_t {
  // Slicing a dataset or writing a cache moves the offset at every step, so there it must stay out
  // of the key. Within the results of one tape, offsets are fixed and better left as constants.
  kIntoOldStorages,
  // For a call that a loop makes at one offset after another, as in `out[i] = ...`.
  kAll,
};

// Returns null if an operand needs retyping first.
std::optional<Hash> KeyOf(const trace::Call& call, const tape::Tape& tape, RuntimeOffsets which);

// For a call whose `key` has no signature: if such calls have been lowered for several offsets
// already, replaces the key by one without the offsets. The first few stay constants for good,
// because a layer's parts, such as its queries, keys and values, are best cut out by constants.
RuntimeOffsets ChooseOffsets(const trace::Call& call, const device::DeviceState::Access& state,
                             Hash& key);

std::vector<trace::OperandState> StatesOf(const trace::Call& call, const tape::Tape& tape,
                                          RuntimeOffsets which);

// Call it for each process group whose collectives are fused. Ranks have the same programs only if
// the offsets that depend on the rank are runtime scalars.
void ExpectPartsByRank(int64_t ranks);

}  // namespace torch_tpu::dispatch
