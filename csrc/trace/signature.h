#pragma once

#include "tape/recording.h"
#include "trace/call.h"

namespace torch_tpu::device {

// What an operand's storage holds, as far as that changes the lowering.
struct OperandState {
  std::optional<Type> stored;
  bool runtime_offset;
};

// All that recording needs to know about calls with one key, worked out at the first of them.
struct Signature {
  // Where one of the kernel's parameters comes from.
  struct Source {
    enum Kind : uint8_t { kStorage, kOffset, kScalar, kSeed, kCounter };
    Kind kind;
    int index;  // Of the call's operand or number.
    DType dtype = DType::Undefined;
    Overflow overflow = Overflow::kWrap;
  };
  struct Shape {
    Dims sizes;
    Dims strides;
    DType dtype = DType::Undefined;  // Which stands for an undefined tensor.
  };
  // Where one of the kernel's results goes.
  struct Destination {
    bool is_fresh;
    int index;  // Of the new tensor, or of the call's operand.
  };

  // If this is set, the call goes to the CPU.
  std::optional<std::string> refusal;
  // Else if there are any, these out= operands need resizing, which makes it another call.
  std::vector<std::pair<int, Shape>> resizes;

  // Null if there is nothing to compute.
  graph::KernelRef kernel;
  std::vector<Source> sources;
  std::vector<Destination> destinations;
  std::vector<Shape> fresh;
  int64_t draws = 0;
  bool reads_storage = false;
  // The one fresh tensor is then no result, but a size that the real lowering needs.
  bool reads_size = false;
};

// Lowers the call. This may run Python, so no tape may be locked.
Signature Analyze(const Call& call, const std::vector<OperandState>& states);

}  // namespace torch_tpu::device
