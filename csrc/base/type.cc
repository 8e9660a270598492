#include "base/type.h"

#include <c10/util/TypeCast.h>

#include <cmath>
#include <cstring>

namespace torch_tpu {
namespace {

template <typename T>
T Cast(const c10::Scalar& number, Overflow overflow) {
  if (overflow == Overflow::kRaise) return number.to<T>();
  if (number.isComplex()) return c10::convert<T>(number.toComplexDouble());
  if (number.isFloatingPoint()) return c10::convert<T>(number.toDouble());
  if (number.type() == DType::UInt64) return c10::convert<T>(number.toUInt64());
  return c10::convert<T>(number.toLong());
}

template <typename T>
ElementBytes EncodeAs(const c10::Scalar& number, Overflow overflow) {
  ElementBytes bytes{};
  T element = Cast<T>(number, overflow);
  std::memcpy(bytes.data(), &element, sizeof(element));
  return bytes;
}

template <typename T>
c10::Scalar RaiseSubnormalAs(double number) {
  double least = std::numeric_limits<T>::min();
  bool is_subnormal = std::abs(number) < least && static_cast<T>(number) != 0;
  return is_subnormal ? std::copysign(least, number) : number;
}

}  // namespace

c10::Scalar RoundSubnormalUp(const c10::Scalar& number, DType dtype) {
  if (!number.isFloatingPoint()) return number;
  switch (c10::toRealValueType(dtype)) {
    case DType::BFloat16:
      return RaiseSubnormalAs<c10::BFloat16>(number.toDouble());
    case DType::Float:
      return RaiseSubnormalAs<float>(number.toDouble());
    case DType::Double:
      return RaiseSubnormalAs<double>(number.toDouble());
    default:
      // The subnormal numbers of float16 and float8 are normal in the float32 that ops compute in.
      return number;
  }
}

std::string Spelling(const Type& type) {
  return c10::str(c10::getDtypeNames(type.dtype).first, c10::IntArrayRef(type.shape));
}

ElementBytes Encode(const c10::Scalar& number, DType dtype, Overflow overflow) {
#define ENCODE(T, name) \
  case DType::name:     \
    return EncodeAs<T>(RoundSubnormalUp(number, dtype), overflow);

  switch (dtype) {
    AT_FORALL_SCALAR_TYPES_WITH_COMPLEX(ENCODE)
    ENCODE(uint16_t, UInt16)
    ENCODE(uint32_t, UInt32)
    ENCODE(uint64_t, UInt64)
    default:
      TORCH_CHECK_TYPE(false, "the tpu device does not support the dtype ", dtype);
  }
#undef ENCODE
}

}  // namespace torch_tpu
