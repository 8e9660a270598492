// Products with one matrix per group of rows, as in a mixture of experts.

#include <bit>

#include "lower/common.h"

namespace torch_tpu::lower {
namespace {

// Tiles are about as high as the average group, and change their height only rarely with the rows.
int64_t TileHeight(int64_t rows, int64_t groups) {
  constexpr uint64_t kLeast = 16, kMost = 256;
  auto average = std::bit_floor(static_cast<uint64_t>(rows / groups));
  return std::min(rows, static_cast<int64_t>(std::clamp(average, kLeast, kMost)));
}

// A tile of consecutive rows from `start` on. `is_inside` marks the rows that this tile computes
// for `group`.
struct RowTile {
  Value group, start, is_inside;

  Value Of(const Value& x) const {
    return DynamicSlice(x, {start, ZeroOf(start)}, {is_inside.size(0), x.size(1)});
  }
  Values MatrixStart() const { return {group, ZeroOf(group), ZeroOf(group)}; }
};

// Threads `initial` through a loop over tiles that cover every group. All tiles have one size, so
// the shapes do not depend on where the groups end, and the amount of work hardly does.
Value ForEachTile(int64_t rows, const Value& ends, const Value& initial,
                  const std::function<Value(const RowTile&, const Value&)>& update) {
  TPU_REQUIRE(ends.rank() == 1 && ends.dtype() == DType::Int);
  if (rows == 0 || ends.numel() == 0 || initial.numel() == 0) return initial;
  Value begins = PadDim(ends, ZeroOf(ends), 0, 1, -1);
  CheckAll((begins <= ends) & (ends <= rows), "offsets must not decrease, nor pass the end");
  int64_t height = TileHeight(rows, ends.numel());
  Value counts = Clamp((ends - begins + (height - 1)) / height, 0, rows);
  Value totals = Cumsum(counts, 0);

  auto step = [&](const Values& state) -> Values {
    const Value& i = state[0];
    Value group = Sum(Convert(totals <= i, DType::Int), {0});
    auto own = [&](const Value& x) { return Reshape(DynamicSlice(x, {group}, {1}), {}); };
    Value first = own(begins) + (i - own(totals - counts)) * height;
    Value start = Minimum(first, rows - height);
    Value row = start + Iota({height, 1}, 0);
    return {i + 1, update({group, start, (row >= first) & (row < own(ends))}, state[1])};
  };
  return While({ZeroOf(ends), initial},
               [&](const Values& state) { return state[0] < Max(totals, {0}); }, step,
               {.least_rounds = rows / height, .takes_padding = true})[1];
}

// Multiplies each row of `a` [rows, k] by its group's matrix in `b` [group, k, n].
Value ByRows(const Value& a, const Value& b, const Value& ends) {
  TPU_REQUIRE(b.size(0) == ends.numel());
  Value zeros = Constant(0, WideDType(a.dtype()), {a.size(0), b.size(2)});
  return ForEachTile(a.size(0), ends, zeros, [&](const RowTile& tile, const Value& result) {
    Value matrix = Squeeze(DynamicSlice(b, tile.MatrixStart(), WithSize(b.shape(), 0, 1)), 0);
    Value rows = Select(tile.is_inside, Matmul(tile.Of(a), matrix), tile.Of(result));
    return DynamicUpdateSlice(result, rows, {tile.start, ZeroOf(tile.start)});
  });
}

// For each group, multiplies the transpose of its rows of `a` [rows, m] by its rows of `b` [rows,
// n]. The result is [group, m, n].
Value SummedByGroup(const Value& a, const Value& b, const Value& ends) {
  TPU_REQUIRE(a.size(0) == b.size(0));
  Value zeros = Constant(0, WideDType(a.dtype()), {ends.numel(), a.size(1), b.size(1)});
  return ForEachTile(a.size(0), ends, zeros, [&](const RowTile& tile, const Value& sums) {
    auto inside = [&](const Value& x) { return Select(tile.is_inside, tile.Of(x), 0); };
    Value sum = DynamicSlice(sums, tile.MatrixStart(), WithSize(sums.shape(), 0, 1)) +
                Contract(inside(a), {{}, {0}}, inside(b), {{}, {0}});
    return DynamicUpdateSlice(sums, sum, tile.MatrixStart());
  });
}

Value GroupedProduct(const Value& a, const Value& b, const Optional& ends) {
  for (const Value& x : {a, b}) TPU_REQUIRE(x.rank() == 2 || x.rank() == 3);
  if (!ends) {
    TPU_REQUIRE(a.rank() == 3 && b.rank() == 3);
    return Matmul(a, b);
  }
  TPU_REQUIRE(a.rank() == 2 || b.rank() == 2);
  if (a.rank() == 3) return SwapLastDims(ByRows(SwapLastDims(b), SwapLastDims(a), *ends));
  return b.rank() == 3 ? ByRows(a, b, *ends) : SummedByGroup(SwapLastDims(a), b, *ends);
}

const Table kOps = {
    {"_grouped_mm", kFloats,
     [](Value a, Value b, Optional ends, Optional bias, std::optional<DType> dtype) {
       TPU_REQUIRE(!bias && dtype.value_or(a.dtype()) == a.dtype());
       return Convert(GroupedProduct(a, b, ends), a.dtype());
     }},
};

}  // namespace
}  // namespace torch_tpu::lower
