#include "hlo/random_bits.h"

#include "base/mesh.h"
#include "hlo/elementwise.h"
#include "hlo/shape.h"
#include "hlo/syntax.h"

namespace torch_tpu::hlo {
namespace {

using Words = std::array<Value, 4>;

Value LowWord(const Value& x) { return Convert(x, DType::UInt32); }
Value HighWord(const Value& x) { return LowWord(ShiftRightLogical(x, 32)); }
Value Joined(const Value& low, const Value& high) {
  return Convert(low, DType::UInt64) | Convert(high, DType::UInt64) << 32;
}

// Philox4x32-10, from Salmon et al., "Parallel random numbers: as easy as 1, 2, 3" (2011).
Words Philox(Words x, const Value& key) {
  constexpr int kRounds = 10;
  constexpr std::array<int64_t, 2> kMultipliers = {0xD2511F53, 0xCD9E8D57};
  constexpr std::array<int64_t, 2> kKeySteps = {0x9E3779B9, 0xBB67AE85};
  std::array keys = {LowWord(key), HighWord(key)};
  for (int round = 0; round < kRounds; ++round) {
    Value first = Convert(x[0], DType::UInt64) * kMultipliers[0];
    Value second = Convert(x[2], DType::UInt64) * kMultipliers[1];
    x = {HighWord(second) ^ x[1] ^ keys[0], LowWord(second), HighWord(first) ^ x[3] ^ keys[1],
         LowWord(first)};
    keys = {keys[0] + kKeySteps[0], keys[1] + kKeySteps[1]};
  }
  return x;
}

// Gives the bits that XLA's generator gives, but each element follows from its own position.
Value BitsByPosition(const Value& seed, const Value& counter, const Type& type) {
  DType index = IndexDType(Product(type.shape));
  Value position = Constant(0, index, type.shape);
  for (int64_t dim = 0; int64_t stride : StridesOf(type.shape)) {
    position = position + Iota(type.shape, dim++, index) * stride;
  }
  bool is_wide = type.dtype == DType::UInt64;
  // The stream's counter has 128 bits, and XLA begins its upper half at the seed.
  Value low = counter + Convert(ShiftRightLogical(position, is_wide ? 1 : 2), DType::UInt64);
  Value high = seed + Convert(low < counter, DType::UInt64);
  auto [a, b, c, d] = Philox({LowWord(low), HighWord(low), LowWord(high), HighWord(high)}, seed);

  Value is_even = Equal(position & 1, 0);
  if (is_wide) return Select(is_even, Joined(a, b), Joined(c, d));
  return Select(Equal(position & 2, 0), Select(is_even, a, b), Select(is_even, c, d));
}

}  // namespace

Value RandomBits(const Value& seed, const Value& counter, const Type& type) {
  // XLA cannot partition its own generator, so every chip would draw the whole array.
  if (IsOnMesh()) return BitsByPosition(seed, counter, type);
  Value state = Stack({seed, counter}, 0);
  std::string algorithm = syntax::Enum("rng_algorithm", "PHILOX");
  return Function::Current().Emit("stablehlo.rng_bit_generator", {state}, {state.type, type},
                                  {syntax::Fields({{"rng_algorithm", algorithm}})})[1];
}

}  // namespace torch_tpu::hlo
