// Kernels and arrays that are good enough to be recorded, but that cannot run.
#pragma once

#include <gtest/gtest.h>

#include "tape/tape.h"

namespace torch_tpu::unit {

using namespace tape;  // NOLINT(google-build-using-namespace)

// Kernels of one name are the same op. Their ids also depend on the shape.
inline KernelRef FakeKernel(std::string_view name, const Dims& shape = {4}, int reuses = -1,
                            int cost = 1) {
  return std::make_shared<Kernel>(Kernel{.results = {{std::make_shared<Type>(shape), reuses}},
                                         .id = Hash().Add(name).Add(shape),
                                         .op = Hash().Add(name),
                                         .cost = cost});
}

inline DataRef Input(const Dims& shape = {4}) { return Data::New({shape}); }

// Appends to a tape or to a recorder, and returns the op's result.
template <typename Target>
DataRef Call(Target& target, const KernelRef& kernel, const std::vector<DataRef>& arguments,
             Phase phase = Phase::kOther) {
  std::vector<Op::Operand> operands;
  operands.reserve(arguments.size());
  for (const DataRef& argument : arguments) operands.push_back({argument.get()});
  return target.Append({kernel, operands, {}, phase})[0];
}

}  // namespace torch_tpu::unit
