#include "lower/op.h"

namespace torch_tpu::lower {
namespace {

DTypes KindOf(DType dtype) {
  switch (dtype) {
    case DType::Bool:
      return kBools;
    case DType::Byte:
    case DType::Char:
    case DType::Short:
    case DType::Int:
    case DType::Long:
      return kInts;
    case DType::Half:
    case DType::BFloat16:
      return kHalves;
    case DType::Float:
    case DType::Double:
      return kWideFloats;
    case DType::ComplexFloat:
    case DType::ComplexDouble:
      return kComplexes;
    default:
      return kExotics;
  }
}

}  // namespace

void RequireDType(DType dtype, int accepted) {
  TORCH_CHECK(KindOf(dtype) & accepted, "it has no lowering for the dtype ", dtype);
}

Table::Table(std::initializer_list<Op> ops) { AllOps().insert(AllOps().end(), ops); }

std::vector<Op>& AllOps() {
  static auto& ops = *new std::vector<Op>;
  return ops;
}

}  // namespace torch_tpu::lower
