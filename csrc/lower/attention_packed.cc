#include "lower/attention_packed.h"

#include <numeric>

#include "hlo/shardy.h"
#include "lower/attention_tiles.h"

namespace torch_tpu::lower {
namespace {

// No sequence is longer, and the sum of two such lengths fits an int32.
constexpr int64_t kAnyLength = (int64_t{1} << 30) - 1;

// The tiles for the sequences with so many queries. A tile has the queries of one sequence in each
// lane. So its shape is fixed, and a sequence's result does not depend on the others.
struct TileShape {
  int64_t least_queries, most_queries;
  int64_t lanes, height, width;
};
using TileShapes = std::array<TileShape, 2>;

constexpr TileShapes kForDocuments = {{{1, 128, 1, 64, 64}, {129, kAnyLength, 1, 256, 256}}};
// A decoded token is a single query, so several sequences share its tile.
constexpr TileShapes kForCaches = {{{1, 1, 4, 1, 128}, {2, kAnyLength, 1, 128, 128}}};
// A tile may begin at the last token, so the arrays get this many more rows.
constexpr int64_t kMargin = 256;

// Where each sequence lies among the tokens. Bad offsets are clamped, to keep the loops short.
struct Spans {
  static Spans Between(const Value& offsets, int64_t tokens) {
    Value bounds = Convert(Clamp(offsets, 0, tokens), DType::Int);
    Value starts = SliceDim(bounds, 0, 0, bounds.size(0) - 1);
    return {starts, Maximum(SliceDim(bounds, 0, 1, bounds.size(0)) - starts, 0)};
  }

  Value starts, counts;
};

Spans KeySpans(const Value& key, const Packing& packing) {
  const Optional& used = packing.used_keys;
  if (packing.table && used) {
    int64_t capacity = std::min(packing.table->size(1) * key.size(1), kAnyLength);
    return {{}, Convert(Clamp(*used, 0, capacity), DType::Int)};
  }
  Spans slots = Spans::Between(packing.key_offsets.value_or(Value{}), key.size(0));
  if (used) slots.counts = Clamp(Convert(*used, DType::Int), 0, slots.counts);
  return slots;
}

int64_t Reach(int64_t window) { return window < 0 ? kAnyLength : std::min(window, kAnyLength); }

// Both turn [lane, token, head, width] into a part of a tile, and back.
Value SwapTokensAndHeads(const Value& x) { return Transpose(x, {0, 2, 1, 3}); }
Value AlongTokens(const Value& by_lane) { return Unsqueeze(Unsqueeze(by_lane, 1), 3); }

// `tokens` and `is_present` are [lane, token].
Rows RowsAtTokens(const Value& tokens, const Value& is_present) {
  return {[=](const Value& x) { return SwapTokensAndHeads(Gather(x, {0}, {tokens})); },
          [=](const Value& x, const Value& part) {
            Value targets = Select(is_present, tokens, -1);
            return Scatter(x, {0}, {targets}, SwapTokensAndHeads(part), Overwrite);
          },
          AlongTokens(is_present)};
}

// The same for consecutive tokens in one lane, where a slice is faster than a gather.
Rows RowsFromToken(const Value& first, const Value& is_present) {
  Box box{{{0, Reshape(first, {}), is_present.size(1)}}};
  return {[=](const Value& x) { return SwapTokensAndHeads(Unsqueeze(box.Of(x), 0)); },
          [=](const Value& x, const Value& part) {
            return box.Set(x, Squeeze(SwapTokensAndHeads(part), 0));
          },
          AlongTokens(is_present)};
}

// Returns `keys_at(number)`, for a cache. XLA would move a conversion of the whole cache out of the
// loop, where it costs far more than converting the tiles. A barrier with the loop's counter stays.
Rows ReadInPlace(const std::function<Rows(const Value&)>& keys_at, const Value& number) {
  auto get = [=](const Value& cache) {
    Values tied = Function::Current().Emit("stablehlo.optimization_barrier", {cache, number},
                                           {cache.type, number.type});
    return keys_at(tied[1]).get(tied[0]);
  };
  return {get, nullptr, keys_at(number).is_present};
}

class PackedTiling {
 public:
  PackedTiling(const Attention& whole, Packing packing)
      : packing_(std::move(packing)),
        queries_(Spans::Between(packing_.query_offsets, whole.query.size(0))),
        keys_(KeySpans(whole.key, packing_)),
        page_size_(packing_.table ? whole.key.size(1) : 0),
        heads_(whole.query.size(1)),
        score_dtype_(WideDType(whole.query.dtype())) {}

  std::vector<Walk> Walks(const TileShapes& shapes) const {
    std::vector<Walk> walks;
    for (const TileShape& shape : shapes) {
      Value fits =
          (queries_.counts >= shape.least_queries) & (queries_.counts <= shape.most_queries);
      walks.push_back(shape.lanes > 1 ? SideBySide(shape, fits) : OneByOne(shape, fits));
    }
    return walks;
  }

  // Only the pages that some query sees have to exist.
  void CheckPages(const Value& table, int64_t page_count) const {
    Value firsts = Iota(table.shape(), 1) * page_size_;
    Value lowest = keys_.counts - queries_.counts - Reach(packing_.left);
    Value ends = Select(queries_.counts > 0, keys_.counts, 0);
    Value is_read = (firsts < Unsqueeze(ends, 1)) & (firsts + page_size_ > Unsqueeze(lowest, 1));
    CheckRange(Select(is_read, table, 0), 0, page_count - 1,
               "block_table names page {}, which the cache does not have",
               Check::Raises::kIndexError);
  }

 private:
  Walk OneByOne(const TileShape& shape, const Value& fits) const {
    Value counts = Select(fits, (queries_.counts + (shape.height - 1)) / shape.height, 0);
    Value ends = Cumsum(counts, 0);
    auto strip = [=, this](const Value& number) {
      Value is_past = ends <= number;
      Value sequence = Reshape(Sum(Convert(is_past, DType::Int), {0}), {1, 1});
      Value earlier = Sum(Select(is_past, counts, 0), {0});
      return StripOf(shape, sequence, Constant(true, DType::Bool),
                     (number - earlier) * shape.height);
    };
    return {Sum(counts, {0}), strip};
  }

  // A strip takes as long as its longest lane, so sequences of similar lengths go together.
  Walk SideBySide(const TileShape& shape, const Value& fits) const {
    Value count = Sum(Convert(fits, DType::Int), {0});
    Value order =
        Sort({Select(fits, keys_.counts, -1), Iota(fits.shape(), 0)}, 0, std::greater<>())[1];
    auto strip = [=, this](const Value& number) {
      Value ranks = number * shape.lanes + Iota({shape.lanes, 1}, 0);
      return StripOf(shape, Gather(order, {0}, {ranks}), ranks < count, Constant(0, DType::Int));
    };
    return {(count + (shape.lanes - 1)) / shape.lanes, strip};
  }

  // `sequence` is [lane, 1]. The strip has each sequence's queries from number `first` on.
  Strip StripOf(const TileShape& shape, const Value& sequence, const Value& is_lane_used,
                const Value& first) const {
    auto of_lanes = [&](const Value& by_sequence) { return Gather(by_sequence, {0}, {sequence}); };
    Value query_count = of_lanes(queries_.counts);
    Value key_count = of_lanes(keys_.counts);
    Value rows = first + Iota({shape.lanes, shape.height}, 1);
    Value is_present = is_lane_used & (rows < query_count);

    // A query sees the keys from `low` up to, but not including, `high`.
    Value shift = key_count - query_count;
    auto low = [&](const Value& row) { return Maximum(row + shift - Reach(packing_.left), 0); };
    auto high = [&](const Value& row) {
      return Minimum(row + shift + (Reach(packing_.right) + 1), key_count);
    };
    Value lows = AlongTokens(low(rows));
    Value highs = AlongTokens(Select(is_present, high(rows), 0));
    Value lowest = low(first);
    Value highest = Select(is_lane_used, high(Minimum(first + shape.height, query_count) - 1), 0);
    Value begin = lowest / shape.width * shape.width;

    auto columns_at = [=](const Value& number) {
      return begin + number * shape.width + Iota({shape.lanes, shape.width}, 1);
    };
    auto keys_at = [=, this](const Value& number) {
      Value columns = columns_at(number);
      return KeysOf(sequence, begin + number * shape.width,
                    (columns >= lowest) & (columns < highest));
    };
    Value start = of_lanes(queries_.starts);
    auto tile = [=, this](const Value& number) -> Tile {
      Value across = Unsqueeze(Unsqueeze(columns_at(number), 1), 1);
      return {packing_.used_keys ? ReadInPlace(keys_at, number) : keys_at(number),
              {.visible = (across >= lows) & (across < highs),
               .dropout = DropoutAt(shape, start + first, number)}};
    };
    return {shape.lanes > 1 ? RowsAtTokens(start + rows, is_present)
                            : RowsFromToken(start + first, is_present),
            Max((highest - begin + (shape.width - 1)) / shape.width, {0, 1}), tile};
  }

  // A strip's first token gives the strip its own random stream, and each tile has a range of that.
  Optional DropoutAt(const TileShape& shape, const Value& first_token, const Value& number) const {
    if (packing_.dropout == 0) return std::nullopt;
    Value seed = packing_.seed + Convert(Reshape(first_token, {}), DType::UInt64);
    Type scores{{1, heads_, shape.height, shape.width}, score_dtype_};
    return DropoutFactors(packing_.dropout, seed, Convert(number, DType::UInt64) << 32, scores);
  }

  // Returns each lane's keys from number `start` on.
  Rows KeysOf(const Value& sequence, const Value& start, const Value& is_present) const {
    if (packing_.table) return KeysInPages(*packing_.table, sequence, start, is_present);
    Value first = Gather(keys_.starts, {0}, {sequence}) + start;
    // A cache has no margin, because adding one would copy it.
    if (is_present.size(0) == 1 && !packing_.used_keys) return RowsFromToken(first, is_present);
    return RowsAtTokens(first + Iota(is_present.shape(), 1), is_present);
  }

  // Gathers the longest runs of tokens that lie within one page and within one tile.
  Rows KeysInPages(const Value& table, const Value& sequence, const Value& start,
                   const Value& is_present) const {
    int64_t run = std::gcd(page_size_, is_present.size(1));
    int64_t runs_per_page = page_size_ / run;
    Value firsts = start + Iota({is_present.size(0), is_present.size(1) / run}, 1) * run;
    Value pages = Convert(Gather(table, {0, 1}, {sequence, firsts / page_size_}), DType::Int);
    Value runs = pages * runs_per_page + firsts % page_size_ / run;
    auto get = [=](const Value& cache) {
      Dims token = Trailing(cache.shape(), 2);
      Value all_runs = Reshape(cache, Join({cache.size(0) * runs_per_page, run}, token));
      Value found = Gather(all_runs, {0}, {runs});
      return SwapTokensAndHeads(Reshape(found, Join(is_present.shape(), token)));
    };
    return {get, nullptr, AlongTokens(is_present)};
  }

  Packing packing_;
  Spans queries_, keys_;
  int64_t page_size_, heads_;
  DType score_dtype_;
};

void CheckOffsets(const Value& offsets, int64_t tokens, const std::string& name) {
  CheckRange(offsets, 0, tokens, name + " has the offset {}, which is outside the packed tokens");
  int64_t count = offsets.size(0);
  CheckRange(SliceDim(offsets, 0, 1, count) - SliceDim(offsets, 0, 0, count - 1), 0, kAnyLength,
             name + " must not decrease, but gives a sequence the length {}");
}

void CheckLengths(const Attention& whole, const Packing& packing) {
  const auto& [query_offsets, key_offsets, used, table, left, right, dropout, seed] = packing;
  CheckOffsets(query_offsets, whole.query.size(0), "cu_seq_q");
  if (table && used) {
    CheckRange(*used, 0, table->size(1) * whole.key.size(1),
               "seqused_k has the length {}, which a row of block_table cannot hold");
  } else if (key_offsets) {
    CheckOffsets(*key_offsets, whole.key.size(0), "cu_seq_k");
    if (!used) return;
    Value room = Spans::Between(*key_offsets, whole.key.size(0)).counts;
    Value fits = (*used >= 0) & (*used <= Convert(room, used->dtype()));
    CheckRange(Select(fits, 0, *used), 0, 0,
               "seqused_k has the length {}, which its sequence in cu_seq_k cannot hold");
  }
}

// Adds the margin. On a mesh, tokens arrive split over the chips, but any tile may need any token.
// So each chip takes all tokens of some heads instead.
Value ReadyForTiles(Value x, int64_t key_heads) {
  if (IsOnMesh() && !Context::Current()->is_exporting) {
    Sharding by_heads;
    for (int i = 0; i < mesh().sub_axis_count(); ++i) {
      if (by_heads.CanSplit({1, key_heads}, 1, i)) by_heads.Set(i, 1);
    }
    x = Constrain(x, by_heads);
  }
  return PadDim(x, ZeroOf(x), 0, 0, kMargin);
}

Attention ReadyForTiles(Attention whole, const Packing& packing) {
  int64_t heads = whole.key.size(-2);
  whole.query = ReadyForTiles(whole.query, heads);
  if (packing.used_keys) return whole;
  whole.key = ReadyForTiles(whole.key, heads);
  whole.value = ReadyForTiles(whole.value, heads);
  return whole;
}

Value WithoutMargin(const Value& x) { return SliceDim(x, 0, 0, x.size(0) - kMargin); }

}  // namespace

Values AttendPacked(const Attention& whole, const Packing& packing) {
  CheckLengths(whole, packing);
  PackedTiling tiling(whole, packing);
  if (packing.table) tiling.CheckPages(*packing.table, whole.key.size(0));
  bool has_cache = packing.used_keys || whole.key.size(0) != whole.query.size(0);
  // Dropout needs the tiles that the backward pass has.
  const TileShapes& shapes = has_cache && packing.dropout == 0 ? kForCaches : kForDocuments;
  Values no_extras;
  Attended attended = AttendInTiles(ReadyForTiles(whole, packing), tiling.Walks(shapes), no_extras);
  return {WithoutMargin(attended.out), Squeeze(WithoutMargin(attended.logsumexp), 2)};
}

Values PackedGradients(const Attention& whole, const Packing& packing, const Upstream& upstream) {
  PackedTiling tiling(whole, packing);
  int64_t heads = whole.key.size(1);
  Upstream ready{ReadyForTiles(upstream.grad, heads), ReadyForTiles(upstream.logsumexp, heads),
                 ReadyForTiles(upstream.agreement, heads)};
  Values no_extras;
  Values grads = GradientsInTiles(ReadyForTiles(whole, packing), tiling.Walks(kForDocuments), ready,
                                  no_extras);
  for (Value& grad : grads) grad = WithoutMargin(grad);
  return grads;
}

}  // namespace torch_tpu::lower
