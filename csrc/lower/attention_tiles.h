#pragma once

#include "lower/attention.h"

// Attention as loops over tiles of the scores, which are never all held at once. The outer loop
// takes a strip of queries, and the inner one the tiles of keys that the strip can see. Each entry
// point describes its strips and tiles as a Walk.
//
// The loops are padded like the function around them. So a number that follows from a size must be
// made a Value outside them, where it can become a runtime scalar.
namespace torch_tpu::lower {

// A window into arrays. It spans the dimensions that it does not list, and those of size 1.
struct Box {
  struct Side {
    int64_t dim;
    Value start;
    int64_t size;
  };

  Value Of(const Value& x) const;
  Value Set(const Value& x, const Value& part) const;

  std::vector<Side> sides;
};

// Where the queries or the keys of a tile lie, in every array that has a row for each of them. A
// part is always [batch, head, position, width], whatever the layout of the arrays.
struct Rows {
  static Rows In(const Box& box, const Value& is_present);

  // Absent rows read as zeros, because they may hold NaN, and writing leaves them as they are.
  Value Read(const Value& x) const;
  Value Write(const Value& x, const Value& part) const;
  Value Add(const Value& x, const Value& part) const;

  std::function<Value(const Value& x)> get;
  // Keys need this only for the backward pass.
  std::function<Value(const Value& x, const Value& part)> set;
  // Broadcasts to a part.
  Value is_present;
};

// Its scoring must hide the absent queries and keys.
struct Tile {
  Rows keys;
  Scoring scoring;
};

struct Strip {
  Rows queries;
  Value tile_count;
  std::function<Tile(const Value& number)> tile;
};

// No two strips may have a query in common, not even those of different walks.
struct Walk {
  Value strip_count;
  std::function<Strip(const Value& number)> strip;
  // Lower bounds on the strips, and on a strip's average number of tiles, for FLOP estimates.
  int64_t least_strips = 1, least_tiles = 1;
};

// The results have the layout of `whole.query`, and the gradients that of their operands. Both
// ignore `whole.scoring`, since each tile has its own.
Attended AttendInTiles(const Attention& whole, const std::vector<Walk>& walks, Values& extras);
Values GradientsInTiles(const Attention& whole, const std::vector<Walk>& walks,
                        const Upstream& upstream, Values& extras);

constexpr int64_t TileCount(int64_t length, int64_t side) { return (length + side - 1) / side; }

}  // namespace torch_tpu::lower
