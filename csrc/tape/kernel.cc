#include "tape/kernel.h"

#include "hlo/compile_cost.h"
#include "hlo/flops.h"
#include "padding/dynamism.h"
#include "tape/parts.h"

namespace torch_tpu::tape {
namespace {

// An update in place is likely to be an output of its program, and each output ends a loop.
int CostOf(const Kernel& kernel) {
  constexpr int kCostOfAnUpdate = 3;
  int cost = hlo::CompileCost(kernel.body);
  for (const Kernel::Result& result : kernel.results) {
    if (result.reuses >= 0) cost += kCostOfAnUpdate;
  }
  return cost;
}

std::vector<std::optional<hlo::Derivation>> DerivationsOf(const hlo::Region& body) {
  std::vector<std::optional<hlo::Derivation>> derivations;
  derivations.reserve(body.results.size());
  for (size_t i = 0; i < body.results.size(); ++i) derivations.push_back(hlo::Derive(body, i));
  if (std::ranges::none_of(derivations, [](const auto& one) { return one.has_value(); })) return {};
  return derivations;
}

}  // namespace

Hash IdOf(const Kernel& kernel) {
  Hash id = Hash().Add(kernel.definition);
  for (const Kernel::Result& result : kernel.results) id.Add(result.reuses);
  for (const hlo::Check& check : kernel.checks) id.Add(check.message);
  return id;
}

KernelRef Complete(Kernel kernel, std::optional<BlockSize> size) {
  kernel.id = IdOf(kernel);
  kernel.cost = CostOf(kernel);
  hlo::Flops flops;
  hlo::CountFlops(kernel.body, flops);
  kernel.has_products = flops.once > 0;
  if (size) kernel.parts = DivideKernel(kernel, *size);
  if (kernel.parts) {
    kernel.body = {};
  } else {
    kernel.exposure = hlo::ExposureOf(kernel.body);
    kernel.structure = padding::StructureOf(kernel.body);
    kernel.derivations = DerivationsOf(kernel.body);
  }
  return std::make_shared<Kernel>(std::move(kernel));
}

}  // namespace torch_tpu::tape
