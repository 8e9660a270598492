// Matrix products of int8, int4 and float8 operands.

#include "lower/common.h"

namespace torch_tpu::lower {
namespace {

Value Int8Matmul(const Value& a, const Value& b) {
  TPU_REQUIRE(a.rank() == 2 && b.rank() == 2 && a.dtype() == DType::Char);
  return Dot(a, {{}, {1}}, b, {{}, {0}}, DType::Int, Precision::kDefault);
}

Value Int8WeightMatmul(const Value& x, const Value& weight, const Value& scales) {
  TPU_REQUIRE(x.rank() == 2 && weight.rank() == 2 && weight.dtype() == DType::Char);
  TPU_REQUIRE(scales.shape() == Dims{weight.size(0)});
  return Convert(Contract(x, {{}, {1}}, Convert(weight, x.dtype()), {{}, {1}}) * Widen(scales),
                 x.dtype());
}

// Int4 weights have CUDA's layout, so that a checkpoint means the same on both. Of each row's run
// of 32 weights, weight 8i + 2w + h is in word w, at nibble 4h + i. A tile has the words of 8 rows
// and of some runs, as [row, word, run].
constexpr int64_t kRun = 32;

Value NibbleShifts() { return Iota({8}, 0, DType::UInt32) * 4; }

// Puts the last dimension into the order of the nibbles, as [run, word, nibble].
Value InNibbleOrder(const Value& x) {
  Value split = Reshape(x, {x.size(0), x.size(1) / kRun, 4, 4, 2});
  return Reshape(MoveDim(split, 2, 4), {x.size(0), x.size(1) / kRun, 4, 8});
}

// Each byte of `pairs` has two weights, the first in its high half.
Value PackInt4(const Value& pairs, int64_t inner_tiles) {
  TPU_REQUIRE(pairs.rank() == 2 && pairs.dtype() == DType::Byte);
  TPU_REQUIRE(inner_tiles == 2 || inner_tiles == 4 || inner_tiles == 8);
  int64_t rows = pairs.size(0);
  int64_t width = 2 * pairs.size(1);
  int64_t runs = inner_tiles / 2;
  TPU_REQUIRE(rows % 8 == 0 && width % (runs * kRun) == 0);
  Value weights = Reshape(Stack({ShiftRightLogical(pairs, 4), pairs & 15}, 2), {rows, width});
  Value words = Sum(InNibbleOrder(Convert(weights, DType::UInt32)) << NibbleShifts(), {3});
  Value tiles = Reshape(words, {rows / 8, 8, width / (runs * kRun), runs, 4});
  return Bitcast(Reshape(Transpose(tiles, {0, 2, 1, 4, 3}), {rows / 8, tiles.size(2), 32, runs}),
                 DType::Int);
}

// Only whole words are rearranged. The activations take the order of the nibbles instead.
Value Int4WeightMatmul(const Value& x, const Value& tiles, int64_t group,
                       const Value& scales_and_zeros) {
  TPU_REQUIRE(x.rank() == 2 && tiles.rank() == 4 && tiles.dtype() == DType::Int);
  int64_t rows = 8 * tiles.size(0);
  int64_t width = tiles.size(1) * tiles.size(3) * kRun;
  TPU_REQUIRE(x.size(1) == width && group > 0 && group % kRun == 0 && width % group == 0);
  TPU_REQUIRE(scales_and_zeros.shape() == Dims({width / group, rows, 2}));
  Value words =
      Reshape(Bitcast(tiles, DType::UInt32), {rows / 8, tiles.size(1), 8, 4, tiles.size(3)});
  words = Reshape(Transpose(words, {0, 2, 1, 4, 3}), {rows, width / group, group / 8, 1});
  Value levels = Convert(ShiftRightLogical(words, NibbleShifts()) & 15, DType::Float) - 8;
  auto of_group = [&](int64_t field) {
    Value numbers = SwapLastDims(Convert(At(scales_and_zeros, 2, field), DType::Float));
    return Reshape(numbers, {rows, width / group, 1, 1});
  };
  Value weight = Reshape(Convert(levels * of_group(0) + of_group(1), x.dtype()), {rows, width});
  Value ordered = Reshape(InNibbleOrder(x), x.shape());
  return Convert(Contract(ordered, {{}, {1}}, weight, {{}, {1}}), x.dtype());
}

// Every float8 value is exact in bfloat16, so this needs no float8 hardware.
Value Float8Matmul(const Value& a, const Value& b) {
  TPU_REQUIRE(a.rank() == 2 && b.rank() == 2 && c10::isFloat8Type(a.dtype()) &&
              c10::isFloat8Type(b.dtype()));
  return Matmul(Convert(a, DType::BFloat16), Convert(b, DType::BFloat16));
}

constexpr int64_t kScaleBlock = 128;

int64_t BlocksIn(int64_t size, int64_t block) { return (size + block - 1) / block; }

// Takes scales as [row or block of rows, block of the contraction], and gives each row its own.
Value ScalesByRow(const Value& scales, int64_t rows, int64_t blocks) {
  TPU_REQUIRE(scales.rank() == 2 && scales.size(1) == blocks);
  Value wide = Convert(scales, DType::Float);
  if (scales.size(0) == rows) return wide;
  TPU_REQUIRE(scales.size(0) == BlocksIn(rows, kScaleBlock));
  return Take(wide, 0, Iota({rows}, 0) / kScaleBlock);
}

// Each block of the contraction has scales of its own, so it takes a product of its own.
Value BlockScaledMatmul(const Value& a, const Value& b, const Value& a_scales,
                        const Value& b_scales, int64_t block) {
  int64_t count = BlocksIn(a.size(1), block);
  auto in_blocks = [&](const Value& x) {
    Value whole = PadDim(x, ZeroOf(x), 1, 0, count * block - x.size(1));
    return MoveDim(Reshape(whole, {x.size(0), count, block}), 1, 0);
  };
  Values blocks = {in_blocks(a), in_blocks(SwapLastDims(b))};
  Values scales = {ScalesByRow(a_scales, a.size(0), count),
                   ScalesByRow(b_scales, b.size(1), count)};
  auto add_block = [&](const Value& i, const Values& sum) -> Values {
    Value product = Float8Matmul(Take(blocks[0], 0, i), SwapLastDims(Take(blocks[1], 0, i)));
    return {sum[0] + product * Unsqueeze(Take(scales[0], 1, i), 1) * Take(scales[1], 1, i)};
  };
  return For(count, {Constant(0, DType::Float, {a.size(0), b.size(1)})}, add_block)[0];
}

Value WithBias(const Value& product, const Optional& bias, DType dtype) {
  return Convert(bias ? product + Convert(*bias, DType::Float) : product, dtype);
}

Value ScaledMatmul(const Value& a, const Value& b, const Value& a_scale, const Value& b_scale,
                   const Optional& bias, Unused /*result_scale*/, std::optional<DType> dtype) {
  TPU_REQUIRE(a.rank() == 2 && b.rank() == 2 && a.size(1) == b.size(0));
  TPU_REQUIRE(a_scale.dtype() == DType::Float && b_scale.dtype() == DType::Float);
  bool has_no_blocks = (a_scale.numel() == 1 || a_scale.shape() == Dims({a.size(0), 1})) &&
                       (b_scale.numel() == 1 || b_scale.shape() == Dims({1, b.size(1)}));
  Value product = has_no_blocks
                      ? Float8Matmul(a, b) * a_scale * b_scale
                      : BlockScaledMatmul(a, b, a_scale, SwapLastDims(b_scale), kScaleBlock);
  return WithBias(product, bias, dtype.value_or(a.dtype()));
}

// These are the values of torch.nn.functional.ScalingType.
enum Recipe : uint8_t { kTensorWise, kRowWise, k1x16, k1x32, k1x128, k128x128 };

// Returns one operand's scales in the form that ScalesByRow takes.
Value ScalesOfRecipe(const Value& scales, int64_t recipe, const Dims& swizzle, int64_t rows,
                     int64_t blocks) {
  if (recipe == k128x128) return SwapLastDims(SliceDim(scales, 0, 0, blocks));
  TPU_REQUIRE(recipe == k1x128 || recipe == k1x32);
  if (swizzle.empty() || swizzle[0] == 0) return Reshape(scales, {rows, blocks});
  // CUDA stores tiles of 128 rows and 4 blocks, in which row 32i + j comes at [j, i].
  Value tiles = Reshape(scales, {BlocksIn(rows, 128), BlocksIn(blocks, 4), 32, 4, 4});
  Value plain =
      Reshape(Transpose(tiles, {0, 3, 2, 1, 4}), {128 * tiles.size(0), 4 * tiles.size(1)});
  return Slice(plain, {0, 0}, {rows, blocks}, {1, 1});
}

// ScaledMatmul for torch.nn.functional.scaled_mm.
Value ScaledMatmulByRecipe(const Value& a, const Value& b, const Values& a_scales,
                           const Dims& a_recipe, const Dims& a_swizzle, const Values& b_scales,
                           const Dims& b_recipe, const Dims& b_swizzle, const Optional& bias,
                           std::optional<DType> dtype, const Dims& contracted) {
  TPU_REQUIRE(a_scales.size() == 1 && b_scales.size() == 1 && contracted.empty());
  if (a_recipe.at(0) <= kRowWise)
    return ScaledMatmul(a, b, a_scales[0], b_scales[0], bias, {}, dtype);
  TPU_REQUIRE(a.rank() == 2 && b.rank() == 2 && a.size(1) == b.size(0));
  TPU_REQUIRE((a_recipe[0] == k1x32) == (b_recipe.at(0) == k1x32));
  int64_t block = a_recipe[0] == k1x32 ? 32 : kScaleBlock;
  int64_t count = BlocksIn(a.size(1), block);
  Value product = BlockScaledMatmul(
      a, b, ScalesOfRecipe(a_scales[0], a_recipe[0], a_swizzle, a.size(0), count),
      ScalesOfRecipe(b_scales[0], b_recipe[0], b_swizzle, b.size(1), count), block);
  return WithBias(product, bias, dtype.value_or(a.dtype()));
}

const Table kOps = {
    {"_int_mm", kInts, Int8Matmul},
    {"_weight_int8pack_mm", kFloats, Int8WeightMatmul},
    {"_convert_weight_to_int4pack", kInts, PackInt4},
    {"_weight_int4pack_mm", kFloats, Int4WeightMatmul},
    {"_scaled_mm", kExotics, ScaledMatmul},
    {"_scaled_mm_v2", kExotics, ScaledMatmulByRecipe},
};

}  // namespace
}  // namespace torch_tpu::lower
