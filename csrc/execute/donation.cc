#include "execute/donation.h"

namespace torch_tpu::execute {
namespace {

// A small array, such as a running mean, is not donated, and so survives a program that fails.
constexpr int64_t kMostCopiedBytes = int64_t{64} << 10;

}  // namespace

std::vector<int> ChooseAliases(const Piece& piece, const Demand& demand) {
  // By result: the input that it is a later state of, or -1.
  std::vector<int> origins;
  std::vector<int64_t> bytes;
  std::span wiring(piece.wiring);
  for (const Node& node : piece.nodes) {
    for (const Kernel::Result& result : node.kernel->results) {
      int origin = -1;
      if (result.reuses >= 0) {
        int code = wiring[result.reuses];
        origin = code < 0 ? ~code : origins[code];
      }
      origins.push_back(origin);
      bytes.push_back(result.type->bytes());
    }
    wiring = wiring.subspan(node.operand_count);
  }

  std::vector<int> aliases(origins.size(), -1);
  std::vector<bool> is_taken(piece.inputs.size());
  // Backwards, so that a storage's last value gets its old buffer.
  for (size_t i = origins.size(); i-- > 0;) {
    int origin = origins[i];
    if (!demand.results[i] || origin < 0 || is_taken[origin] || bytes[i] <= kMostCopiedBytes)
      continue;
    if (demand.partition && demand.partition->inputs[origin] != demand.shardings[i]) continue;
    is_taken[origin] = true;
    aliases[i] = origin;
  }
  return aliases;
}

Donation ChooseDonation(const Recording& recording, const Liveness& liveness, const Piece& piece,
                        const Program& program) {
  Donation donation;
  for (int argument : program.aliased) {
    int slot = piece.inputs[program.arguments[argument]];
    if (liveness.IsNeededFrom(slot, piece.end) || recording.slots[slot]->SharesBuffer()) {
      donation.kept_arguments.push_back(argument);
    } else {
      donation.slots.push_back(slot);
    }
  }
  return donation;
}

}  // namespace torch_tpu::execute
