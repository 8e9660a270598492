#include "lower/attention_dense.h"

#include <bit>

#include "lower/attention_tiles.h"

namespace torch_tpu::lower {
namespace {

constexpr int64_t kDenseSide = 512;

bool NeedsTiles(const Attention& whole) {
  return whole.query.size(2) * whole.key.size(2) > kMostScoresAtOnce;
}

Value WithFourDims(const Value& bias) {
  return Reshape(bias, Join(Dims(4 - bias.rank(), 1), bias.shape()));
}

// Adds the part of the bias within `box`. If there is an extra, it collects the bias's gradient.
Scoring Biased(const Optional& bias, const Box& box) {
  if (!bias) return {};
  auto modify = [box, all = *bias](const Value& products, Values& /*extras*/) {
    return products + Convert(box.Of(WithFourDims(all)), products.dtype());
  };
  auto differentiate = [box](const Value& /*products*/, const Value& grad, Values& extras) {
    for (Value& sum : extras) {
      Value old = box.Of(sum);
      sum = box.Set(sum, old + SumTo(grad, old.shape()));
    }
    return grad;
  };
  return {modify, differentiate};
}

Scoring ScoringOfAll(const Attention& whole, const DenseMasking& masking) {
  TPU_REQUIRE(masking.dropout == 0);
  Scoring scoring = Biased(masking.bias, {});
  Dims plane = {whole.query.size(2), whole.key.size(2)};
  if (masking.is_causal) scoring.visible = Iota(plane, 1) <= Iota(plane, 0);
  return scoring;
}

// One side of a tile. `positions` and `is_new` have an element for each query or key.
struct Stretch {
  Value start, positions, is_new;
  int64_t size;

  Rows AsRows() const { return Rows::In({{{2, start, size}}}, Unsqueeze(is_new, 1)); }
};

// Divides the queries or the keys into stretches. The last one overlaps the one before it, because
// padding to whole tiles would copy the keys and the bias.
struct Stretches {
  // Where the other side of a tile is short, this side is longer.
  Stretches(int64_t length, int64_t other_length) {
    auto across = static_cast<int64_t>(std::bit_ceil<uint64_t>(other_length));
    size = std::min(length, kDenseSide * kDenseSide / std::clamp<int64_t>(across, 128, kDenseSide));
    count = TileCount(length, size);
    step = Constant(size, DType::Int);
    last_start = Constant(length - size, DType::Int);
    runtime_count = Constant(count, DType::Int);
  }

  Stretch At(const Value& number) const {
    Value start = Minimum(number * step, last_start);
    Value positions = start + Iota({size}, 0);
    return {start, positions, positions >= number * step, size};
  }

  int64_t size, count;
  Value step, last_start, runtime_count;
};

class DenseTiling {
 public:
  DenseTiling(const Attention& whole, DenseMasking masking)
      : masking_(std::move(masking)),
        rows_(whole.query.size(2), whole.key.size(2)),
        columns_(whole.key.size(2), whole.query.size(2)),
        scores_{Join(Leading(whole.query.shape(), 2), {rows_.size, columns_.size}),
                WideDType(whole.query.dtype())},
        draws_per_tile_(Constant(Product(scores_.shape), DType::UInt64)) {}

  Walk AsWalk() const {
    return {rows_.runtime_count, [this](const Value& row) { return StripAt(row); }, rows_.count,
            VisitedCount() / rows_.count};
  }

 private:
  int64_t VisitedCount() const {
    int64_t visited = 0;
    for (int64_t row = 1; row <= rows_.count; ++row) {
      int64_t reached = TileCount(row * rows_.size, columns_.size);
      visited += masking_.is_causal ? std::min(reached, columns_.count) : columns_.count;
    }
    return visited;
  }

  Strip StripAt(const Value& row) const {
    Stretch queries = rows_.At(row);
    Value count = columns_.runtime_count;
    if (masking_.is_causal)
      count = Minimum(count, (queries.start + rows_.step - 1) / columns_.step + 1);
    return {queries.AsRows(), count, [this, queries, row](const Value& column) {
              return TileAt(queries, columns_.At(column), row * columns_.runtime_count + column);
            }};
  }

  Tile TileAt(const Stretch& queries, const Stretch& keys, const Value& number) const {
    Scoring scoring =
        Biased(masking_.bias, {{{2, queries.start, queries.size}, {3, keys.start, keys.size}}});
    Value visible = Unsqueeze(queries.is_new, 1) & keys.is_new;
    if (masking_.is_causal) visible = visible & (keys.positions <= Unsqueeze(queries.positions, 1));
    scoring.visible = visible;
    if (masking_.dropout > 0) scoring.dropout = DropoutAt(number);
    return {keys.AsRows(), scoring};
  }

  // Each tile has its own range of the seed's random stream.
  Value DropoutAt(const Value& number) const {
    Value counter = Convert(number, DType::UInt64) * draws_per_tile_;
    return DropoutFactors(masking_.dropout, masking_.seed, counter, scores_);
  }

  DenseMasking masking_;
  Stretches rows_, columns_;
  Type scores_;
  Value draws_per_tile_;
};

}  // namespace

Attended AttendDense(Attention whole, const DenseMasking& masking) {
  Values no_extras;
  if (NeedsTiles(whole))
    return AttendInTiles(whole, {DenseTiling(whole, masking).AsWalk()}, no_extras);
  whole.scoring = ScoringOfAll(whole, masking);
  return AttendAtOnce(whole, no_extras);
}

Values DenseGradients(Attention whole, const DenseMasking& masking, const Upstream& upstream,
                      bool of_bias) {
  const Optional& bias = masking.bias;
  Values extras;
  if (of_bias && bias) extras.push_back(WideZeros(WithFourDims(*bias)));
  Values grads;
  if (NeedsTiles(whole)) {
    grads = GradientsInTiles(whole, {DenseTiling(whole, masking).AsWalk()}, upstream, extras);
  } else {
    whole.scoring = ScoringOfAll(whole, masking);
    grads = Narrowed(whole.Gradients(upstream, extras), whole.query.dtype());
  }
  grads.push_back(of_bias && bias ? Convert(Reshape(extras[0], bias->shape()), bias->dtype())
                                  : Value{});
  return grads;
}

}  // namespace torch_tpu::lower
