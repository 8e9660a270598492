#include "hlo/flops.h"

#include "hlo/linear.h"

namespace torch_tpu::hlo {
namespace {

// Returns how many multiply-adds make each element of the result. That is 0 for anything but a
// matrix product or a convolution.
double Depth(const Instruction& instruction) {
  const std::any& details = instruction.attributes.details;
  if (const auto* dot = std::any_cast<std::pair<DotDims, DotDims>>(&details))
    return static_cast<double>(
        Product(Pick(instruction.operands[0].shape(), dot->first.contracting)));
  const auto* convolution = std::any_cast<std::pair<Convolution, Precision>>(&details);
  if (!convolution || instruction.results[0].numel() == 0) return 0;
  const Value& kernel = instruction.operands[1];
  int64_t sharers =
      kernel.size(convolution->first.kernel.batch) * Product(convolution->first.input_dilations);
  return static_cast<double>(kernel.numel()) / static_cast<double>(sharers);
}

}  // namespace

void CountFlops(const Region& region, Flops& flops, double rounds) {
  for (const Instruction& instruction : region.instructions) {
    double once = 2 * Depth(instruction) * static_cast<double>(instruction.results[0].numel());
    flops.once += once;
    flops.repeated += once * (rounds - 1);
    const auto* loop = std::any_cast<Loop>(&instruction.attributes.details);
    for (const Region& inner : instruction.regions)
      CountFlops(inner, flops, loop ? rounds * static_cast<double>(loop->least_rounds) : rounds);
  }
}

}  // namespace torch_tpu::hlo
