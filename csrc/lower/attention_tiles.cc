// Long attention as a loop over square tiles of the scores, which are never all held at once.

#include <cmath>

#include "hlo/random_bits.h"
#include "lower/attention.h"

namespace torch_tpu::lower {
namespace {

constexpr int64_t kSide = 512;

int64_t TileCount(int64_t length) { return (length + kSide - 1) / kSide; }

// Pads `dim` to a whole number of tiles. A loop needs exact shapes, so this is also what lets
// nearby lengths share a program.
Value InWholeTiles(const Value& x, int64_t dim = 2) {
  if (x.size(dim) == 1) return x;
  return PadDim(x, ZeroOf(x), dim, 0, TileCount(x.size(dim)) * kSide - x.size(dim));
}

// Where a tile starts in dimensions 2 and 3 of an array. The tile spans all of a dimension that has
// no start, or that has size 1.
struct Place {
  Optional row, column;

  Value Of(const Value& x) const {
    Dims sizes = x.shape();
    if (row && sizes[2] > 1) sizes[2] = kSide;
    if (column && sizes[3] > 1) sizes[3] = kSide;
    return DynamicSlice(x, Starts(x), sizes);
  }

  Value Set(const Value& x, const Value& part) const {
    return DynamicUpdateSlice(x, part, Starts(x));
  }

  Value Add(const Value& x, const Value& part) const { return Set(x, Of(x) + part); }

  Values Starts(const Value& x) const {
    Value zero = Constant(0, DType::Int);
    return {zero, zero, row && x.size(2) > 1 ? *row : zero,
            column && x.size(3) > 1 ? *column : zero};
  }
};

struct Tile {
  Attention attention;
  Place queries, keys, scores;
};

class Tiling {
 public:
  Tiling(const Attention& whole, Masking masking)
      : padded_{InWholeTiles(whole.query), InWholeTiles(whole.key), InWholeTiles(whole.value),
                std::nullopt, whole.scale},
        masking_(std::move(masking)),
        key_count_(Constant(whole.key.size(2), DType::Int)) {
    if (!whole.bias) return;
    Dims shape = Join(Dims(4 - whole.bias->rank(), 1), whole.bias->shape());
    padded_.bias = InWholeTiles(InWholeTiles(Reshape(*whole.bias, shape), 2), 3);
  }

  const Attention& padded() const { return padded_; }

  // Threads `state` through a loop over the tiles, row by row. Skips tiles that a causal mask
  // hides.
  Values Fold(Values state, const std::function<Values(const Tile&, const Values&)>& visit) const {
    state.insert(state.begin(), 2, Constant(0, DType::Int));
    Values last = While(
        state, [&](const Values& s) { return s[0] < padded_.query.size(2); },
        [&](const Values& s) {
          const Value &row = s[0], &column = s[1];
          Value ends_row = column + kSide >= padded_.key.size(2);
          if (masking_.is_causal) ends_row = ends_row | (column >= row);
          Values next = visit(TileAt(row, column), {s.begin() + 2, s.end()});
          next.insert(next.begin(),
                      {Select(ends_row, row + kSide, row), Select(ends_row, 0, column + kSide)});
          return next;
        },
        {VisitedCount()});
    return {last.begin() + 2, last.end()};
  }

 private:
  int64_t VisitedCount() const {
    int64_t count = 0;
    int64_t columns = TileCount(padded_.key.size(2));
    for (int64_t row = 0; row < TileCount(padded_.query.size(2)); ++row)
      count += masking_.is_causal ? std::min(row + 1, columns) : columns;
    return count;
  }

  Tile TileAt(const Value& row, const Value& column) const {
    Place queries{row}, keys{column}, scores{row, column};
    Attention part{queries.Of(padded_.query), keys.Of(padded_.key), keys.Of(padded_.value),
                   std::nullopt, padded_.scale};
    if (padded_.bias) part.bias = scores.Of(*padded_.bias);
    Value positions = Iota({kSide, kSide}, 1) + column;
    Value visible = positions < key_count_;
    part.visible =
        masking_.is_causal ? visible & (positions <= Iota({kSide, kSide}, 0) + row) : visible;
    if (masking_.dropout > 0) part.dropout = DropoutAt(row, column);
    return {part, queries, keys, scores};
  }

  // Returns a tile's dropout factors. Each tile has its own range of the seed's random stream, so
  // that the backward pass can draw the same factors again.
  Value DropoutAt(const Value& row, const Value& column) const {
    Dims shape = Join(Leading(padded_.query.shape(), 2), {kSide, kSide});
    Value number = row / kSide * (padded_.key.size(2) / kSide) + column / kSide;
    Value counter = Convert(number, DType::UInt64) * Product(shape);
    Value bits = RandomBits(masking_.seed, counter, {shape, DType::UInt32});
    Value is_kept = bits >= static_cast<int64_t>(std::ldexp(masking_.dropout, 32));
    return Convert(is_kept, WideDType(padded_.query.dtype())) / (1 - masking_.dropout);
  }

  Attention padded_;
  Masking masking_;
  Value key_count_;
};

Value WideZeros(const Value& like) { return Constant(0, WideDType(like.dtype()), like.shape()); }

}  // namespace

Values AttendInTiles(const Attention& whole, const Masking& masking) {
  Tiling tiling(whole, masking);
  const Value& query = tiling.padded().query;
  Value totals = Constant(0, WideDType(query.dtype()), WithSize(query.shape(), 3, 1));
  Value sums = BroadcastTo(ZeroOf(totals), WithSize(query.shape(), 3, whole.value.size(3)));
  Values results = tiling.Fold(
      {sums, FullLike(totals, -kInfinity), totals},
      [](const Tile& tile, const Values& so_far) -> Values {
        const Place& rows = tile.queries;
        Value scores = tile.attention.Scores();
        Value peak = Maximum(rows.Of(so_far[1]), Max(scores, {3}, kKeepDims));
        Value exps = Exp(scores - Finite(peak));
        // The sums so far are relative to the previous maximum, so rescale them to the new one.
        Value shrink = Exp(rows.Of(so_far[1]) - Finite(peak));
        return {rows.Set(so_far[0], rows.Of(so_far[0]) * shrink + tile.attention.Mix(exps)),
                rows.Set(so_far[1], peak),
                rows.Set(so_far[2], rows.Of(so_far[2]) * shrink + Sum(exps, {3}, kKeepDims))};
      });
  for (Value& result : results) result = SliceDim(result, 2, 0, whole.query.size(2));
  return results;
}

Values GradientsInTiles(const Attention& whole, const Masking& masking, const Value& grad,
                        const Value& logsumexp, const Value& agreement, bool of_bias) {
  Tiling tiling(whole, masking);
  const Attention& padded = tiling.padded();
  Values by_query = {InWholeTiles(grad), InWholeTiles(logsumexp), InWholeTiles(agreement)};
  Values zeros = {WideZeros(padded.query), WideZeros(padded.key), WideZeros(padded.value)};
  if (of_bias && padded.bias) zeros.push_back(WideZeros(*padded.bias));
  Values grads = tiling.Fold(zeros, [&](const Tile& tile, Values sums) {
    const Place& rows = tile.queries;
    Values parts =
        tile.attention.Gradients(rows.Of(by_query[0]), rows.Of(by_query[1]), rows.Of(by_query[2]));
    std::array places = {tile.queries, tile.keys, tile.keys, tile.scores};
    for (size_t i = 0; i < sums.size(); ++i) sums[i] = places.at(i).Add(sums[i], parts[i]);
    return sums;
  });

  Values operands = {whole.query, whole.key, whole.value, whole.bias.value_or(Value{})};
  for (size_t i = 0; i < grads.size(); ++i) {
    const Dims& shape = operands[i].shape();
    Dims limits = Join(Dims(4 - shape.size(), 1), shape);
    grads[i] = Reshape(Slice(grads[i], Dims(4, 0), limits, Dims(4, 1)), shape);
  }
  grads.resize(operands.size());
  return grads;
}

}  // namespace torch_tpu::lower
