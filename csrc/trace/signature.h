#pragma once

#include "tape/recording.h"
#include "trace/call.h"

namespace torch_tpu::trace {

// What an operand's storage holds, as far as that changes the lowering.
struct OperandState {
  std::optional<Type> stored;
  bool runtime_offset;
};

// All that recording needs to know about the calls that have one key. The first such call works it
// out.
struct Signature {
  // Where one of the kernel's parameters comes from.
  struct Source {
    enum Kind : uint8_t { kStorage, kOffset, kScalar, kSeed, kCounter };
    Kind kind;
    int index;  // Among the call's operands or scalars.
    DType dtype = DType::Undefined;
    Overflow overflow = Overflow::kWrap;
  };
  struct Shape {
    Dims sizes;
    Dims strides;
    DType dtype = DType::Undefined;  // Undefined stands for an undefined tensor.
  };
  // Where one of the kernel's results goes.
  struct Destination {
    bool is_fresh;
    int index;  // Among the new tensors, or among the call's operands.
  };

  // Why the device cannot lower the call. If this is set, the call goes to the CPU.
  std::optional<std::string> refusal;
  // The out= operands that need resizing first. The call has another signature afterwards.
  std::vector<std::pair<int, Shape>> resizes;

  // Null if there is nothing to compute.
  tape::KernelRef kernel;
  std::vector<Source> sources;
  std::vector<Destination> destinations;
  std::vector<Shape> fresh;
  int64_t draws = 0;
  bool reads_storage = false;
  // If this is set, the one fresh tensor is not a result, but a size that the lowering needs.
  bool reads_size = false;
};

// Lowers the call. This may run Python, so no device may be locked.
Signature Analyze(const Call& call, const std::vector<OperandState>& states);

}  // namespace torch_tpu::trace
