#include "lower/attention_flex.h"

#include "base/mesh.h"
#include "lower/attention_tiles.h"

namespace torch_tpu::lower {
namespace {

enum BlockKind : uint8_t { kEmptyBlock, kPartialBlock, kFullBlock };

// Divides the queries or the keys into tiles, and each tile into cells that lie within one block.
// Small blocks share a tile, and a large block has several.
struct Cells {
  Cells(int64_t length, int64_t block_size) : block(std::min(block_size, length)) {
    constexpr int64_t kUsualSide = 256, kLongestSide = 512;
    size = std::min(block, kLongestSide);
    while (block < length && block % size != 0) --size;
    blocks = TileCount(length, block);
    per_tile = std::clamp<int64_t>(kUsualSide / size, 1, TileCount(length, size));
    tiles = TileCount(length, side());
    runtime_tiles = Constant(tiles, DType::Int);
    runtime_length = Constant(length, DType::Int);
    runtime_side = Constant(side(), DType::Int);
    runtime_per_tile = Constant(per_tile, DType::Int);
  }

  int64_t side() const { return size * per_tile; }
  Value BlockOfEach() const { return Iota({tiles * per_tile}, 0) * size / block; }
  Value Positions(const Value& tile) const { return tile * runtime_side + Iota({side()}, 0); }
  Value IsPresent(const Value& tile) const { return Positions(tile) < runtime_length; }
  // The user's functions may index with a position, so they see none past the end.
  Value SafePositions(const Value& tile) const {
    return Minimum(Positions(tile), runtime_length - 1);
  }
  Box::Side OfElements(const Value& tile) const { return {2, tile * runtime_side, side()}; }
  Box::Side OfCells(int64_t dim, const Value& tile) const {
    return {dim, tile * runtime_per_tile, per_tile};
  }
  Value InWholeTiles(const Value& x) const {
    return PadDim(x, ZeroOf(x), 2, 0, tiles * side() - x.size(2));
  }

  int64_t block, blocks, size, per_tile, tiles;
  Value runtime_tiles, runtime_length, runtime_side, runtime_per_tile;
};

// Returns `kind` for the listed blocks, and kEmptyBlock for the others.
Value MarkListed(const BlockList& list, int64_t row_length, BlockKind kind) {
  Value columns = Convert(list.columns, DType::Int);
  Value is_listed = Iota(columns.shape(), 3) < Unsqueeze(Convert(list.counts, DType::Int), 3);
  Value empty = Constant(int{kEmptyBlock}, DType::Int, WithSize(columns.shape(), 3, row_length));
  return PutAlong(empty, 3, Select(is_listed, columns, -1), Constant(int{kind}, DType::Int),
                  Overwrite);
}

class FlexTiling {
 public:
  FlexTiling(const Attention& whole, const FlexMasking& masking)
      : functions_(masking.functions),
        rows_(whole.query.size(2), masking.block_height),
        columns_(whole.key.size(2), masking.block_width),
        batch_(whole.query.size(0)),
        heads_(whole.query.size(1)),
        kinds_(KindsOfCells(masking)),
        // A mesh splits the batch over its chips, which then have to visit the same tiles.
        is_by_entry_(kinds_.size(0) > 1 && !IsOnMesh()) {
    Value by_tile = Reshape(kinds_, {kinds_.size(0), kinds_.size(1), rows_.tiles, rows_.per_tile,
                                     columns_.tiles, columns_.per_tile});
    Value greatest = Max(by_tile, {1, 3, 5});
    if (!is_by_entry_) greatest = Max(greatest, {0}, kKeepDims);
    Value is_needed = Minimum(greatest, 1);
    tile_counts_ = Sum(is_needed, {2});
    tile_lists_ = Sort({is_needed, Iota(is_needed.shape(), 2)}, 2, std::greater<>())[1];
  }

  const Cells& rows() const { return rows_; }

  Attention InWholeTiles(const Attention& whole) const {
    return {rows_.InWholeTiles(whole.query), columns_.InWholeTiles(whole.key),
            columns_.InWholeTiles(whole.value), whole.scale};
  }

  Walk AsWalk() const {
    return {Constant(tile_counts_.numel(), DType::Int),
            [this](const Value& number) { return StripAt(number); }, tile_counts_.numel()};
  }

 private:
  Value KindsOfCells(const FlexMasking& masking) const {
    Value kinds = MarkListed(masking.partial, columns_.blocks, kPartialBlock);
    if (masking.full)
      kinds = Maximum(kinds, MarkListed(*masking.full, columns_.blocks, kFullBlock));
    auto fits = [&](int64_t dim, int64_t size) {
      return kinds.size(dim) == 1 || kinds.size(dim) == size;
    };
    TORCH_CHECK(fits(0, batch_) && fits(1, heads_), "the block mask is for a batch of ",
                kinds.size(0), " with ", kinds.size(1), " heads, but the query has a batch of ",
                batch_, " with ", heads_);
    return Take(Take(kinds, 2, rows_.BlockOfEach()), 3, columns_.BlockOfEach());
  }

  Box Within(const Value& entry, std::vector<Box::Side> sides) const {
    if (is_by_entry_) sides.push_back({0, entry, 1});
    return {sides};
  }

  Rows RowsOf(const Cells& cells, const Value& entry, const Value& tile) const {
    return Rows::In(Within(entry, {cells.OfElements(tile)}), Unsqueeze(cells.IsPresent(tile), 1));
  }

  Strip StripAt(const Value& number) const {
    Value entry = number / rows_.runtime_tiles;
    Value row = number % rows_.runtime_tiles;
    return {RowsOf(rows_, entry, row), Gather(tile_counts_, {0, 1}, {entry, row}),
            [=, this](const Value& visit) {
              return TileAt(entry, row, Gather(tile_lists_, {0, 1, 2}, {entry, row, visit}));
            }};
  }

  // Returns the kind of block that each score of a tile is in.
  Value KindsAt(const Value& entry, const Value& row, const Value& column) const {
    Value cells = Within(entry, {rows_.OfCells(2, row), columns_.OfCells(3, column)}).Of(kinds_);
    Dims leading = Leading(cells.shape(), 2);
    Dims spread = Join(leading, {rows_.per_tile, rows_.size, columns_.per_tile, columns_.size});
    Value kinds = Reshape(BroadcastInDim(cells, spread, {0, 1, 2, 4}),
                          Join(leading, {rows_.side(), columns_.side()}));
    return Select(Unsqueeze(rows_.IsPresent(row), 1) & columns_.IsPresent(column), kinds,
                  int{kEmptyBlock});
  }

  Tile TileAt(const Value& entry, const Value& row, const Value& column) const {
    Values positions = {is_by_entry_ ? Unsqueeze(entry, 0) : Iota({batch_}, 0), Iota({heads_}, 0),
                        rows_.SafePositions(row), columns_.SafePositions(column)};
    Value kinds = KindsAt(entry, row, column);
    // The backward pass modifies the scores before it differentiates them.
    auto visible = std::make_shared<Value>();
    auto modify = [=, this](const Value& products, Values& extras) {
      Values results = functions_.modify(products, positions, extras);
      *visible = Equal(kinds, int{kFullBlock}) | (Equal(kinds, int{kPartialBlock}) & results[1]);
      return Select(*visible, Convert(results[0], products.dtype()), -kInfinity);
    };
    // A score function need not have a finite derivative where the mask hides the score.
    auto differentiate = [=, this](const Value& products, const Value& grad, Values& extras) {
      return Select(*visible, functions_.differentiate(products, grad, positions, extras), 0);
    };
    return {RowsOf(columns_, entry, column), {modify, differentiate}};
  }

  FlexFunctions functions_;
  Cells rows_, columns_;
  int64_t batch_, heads_;
  // The kind of each cell, as [batch, head, row, column].
  Value kinds_;
  // Whether a strip has one entry of the batch, or all of them.
  bool is_by_entry_;
  // How many tiles each strip visits, as [entry, row], and which, as [entry, row, visit].
  Value tile_counts_, tile_lists_;
};

Value CroppedLike(const Value& x, const Value& original) {
  return SliceDim(x, 2, 0, original.size(2));
}

}  // namespace

Attended AttendFlex(const Attention& whole, const FlexMasking& masking, Values& extras) {
  FlexTiling tiling(whole, masking);
  auto [out, logsumexp, peak] =
      AttendInTiles(tiling.InWholeTiles(whole), {tiling.AsWalk()}, extras);
  const Value& query = whole.query;
  return {CroppedLike(out, query), CroppedLike(logsumexp, query), CroppedLike(peak, query)};
}

Values FlexGradients(const Attention& whole, const FlexMasking& masking, const Upstream& upstream,
                     Values& extras) {
  FlexTiling tiling(whole, masking);
  const Cells& rows = tiling.rows();
  Upstream padded{rows.InWholeTiles(upstream.grad), rows.InWholeTiles(upstream.logsumexp),
                  rows.InWholeTiles(upstream.agreement)};
  Values grads = GradientsInTiles(tiling.InWholeTiles(whole), {tiling.AsWalk()}, padded, extras);
  return {CroppedLike(grads[0], whole.query), CroppedLike(grads[1], whole.key),
          CroppedLike(grads[2], whole.value)};
}

}  // namespace torch_tpu::lower
