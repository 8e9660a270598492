#include "lower/attention_tiles.h"

namespace torch_tpu::lower {
namespace {

Values StartsIn(const Value& x, const Box& box) {
  Values starts(x.rank(), Constant(0, DType::Int));
  for (const Box::Side& side : box.sides) {
    if (x.size(side.dim) > 1) starts[side.dim] = side.start;
  }
  return starts;
}

using RoundBody = std::function<Values(const Value& number, const Values& state)>;

// Returns the state after `count` rounds. The loop also carries `extras`, which a round may change.
Values FoldRounds(const Value& count, int64_t least_rounds, const Values& initial, Values& extras,
                  const RoundBody& round) {
  auto pack = [&](Values state, const Value& number) {
    state.insert(state.end(), extras.begin(), extras.end());
    state.push_back(number);
    return state;
  };
  auto unpack = [&](const Values& all) {
    auto end_of_state = all.begin() + std::ssize(initial);
    extras.assign(end_of_state, all.end() - 1);
    return Values(all.begin(), end_of_state);
  };
  auto goes_on = [&](const Values& all) { return all.back() < count; };
  auto advance = [&](const Values& all) {
    Values next = round(all.back(), unpack(all));
    return pack(next, all.back() + 1);
  };
  return unpack(While(pack(initial, Constant(0, DType::Int)), goes_on, advance,
                      {.least_rounds = least_rounds, .takes_padding = true}));
}

// `key` is the tile's own. Keys may have a narrower dtype than the queries, and a whole batch may
// share them.
Attention PartOf(const Attention& whole, const Tile& tile, const Value& query, const Value& key) {
  auto like_query = [&](const Value& x) {
    return BroadcastTo(Convert(x, query.dtype()), WithSize(x.shape(), 0, query.size(0)));
  };
  return {query, like_query(key), like_query(tile.keys.Read(whole.value)), whole.scale,
          tile.scoring};
}

// Returns an array with a row of `width` elements for each row of `query`.
Value PerQuery(const Value& query, double number, DType dtype, int64_t width) {
  return Constant(number, dtype, WithSize(query.shape(), -1, width));
}

Attended AttendStrip(const Attention& whole, const Strip& strip, int64_t least_tiles,
                     Values& extras) {
  Value query = strip.queries.Read(whole.query);
  DType wide = WideDType(query.dtype());
  Values nothing = {PerQuery(query, 0, wide, whole.value.size(-1)),
                    PerQuery(query, -kInfinity, wide, 1), PerQuery(query, 0, wide, 1)};
  auto add_tile = [&](const Value& number, const Values& so_far) -> Values {
    const Value &sums = so_far[0], &old_peak = so_far[1], &total = so_far[2];
    Tile tile = strip.tile(number);
    // Absent keys need not be zeros here, since their scores are hidden.
    Attention part = PartOf(whole, tile, query, tile.keys.get(whole.key));
    Value scores = part.Scores(extras);
    Value peak = Maximum(old_peak, Max(scores, {3}, kKeepDims));
    Value exps = Exp(scores - Finite(peak));
    // The sums so far are relative to the previous maximum, so rescale them to the new one.
    Value shrink = Exp(old_peak - Finite(peak));
    return {sums * shrink + part.Mix(exps), peak, total * shrink + Sum(exps, {3}, kKeepDims)};
  };
  Values all = FoldRounds(strip.tile_count, least_tiles, nothing, extras, add_tile);
  Value total = AsDivisor(all[2]);
  return {Convert(all[0] / total, query.dtype()), all[1] + Log(total), all[1]};
}

// Returns `grads` with the strip's share of each.
Values AddStripGradients(const Attention& whole, const Strip& strip, int64_t least_tiles,
                         const Upstream& upstream, Values grads, Values& extras) {
  const Rows& rows = strip.queries;
  Value query = rows.Read(whole.query);
  Upstream own{rows.Read(upstream.grad), rows.Read(upstream.logsumexp),
               rows.Read(upstream.agreement)};
  auto add_tile = [&](const Value& number, const Values& sums) -> Values {
    Tile tile = strip.tile(number);
    Values parts = PartOf(whole, tile, query, tile.keys.Read(whole.key)).Gradients(own, extras);
    return {sums[0] + parts[0], tile.keys.Add(sums[1], parts[1]), tile.keys.Add(sums[2], parts[2])};
  };
  Value of_all_queries = std::exchange(grads[0], WideZeros(query));
  grads = FoldRounds(strip.tile_count, least_tiles, grads, extras, add_tile);
  grads[0] = rows.Write(of_all_queries, Convert(grads[0], query.dtype()));
  return grads;
}

}  // namespace

Value Box::Of(const Value& x) const {
  Dims sizes = x.shape();
  for (const Side& side : sides) {
    if (x.size(side.dim) > 1) sizes[side.dim] = side.size;
  }
  return DynamicSlice(x, StartsIn(x, *this), sizes);
}

Value Box::Set(const Value& x, const Value& part) const {
  return DynamicUpdateSlice(x, part, StartsIn(x, *this));
}

Rows Rows::In(const Box& box, const Value& is_present) {
  return {[box](const Value& x) { return box.Of(x); },
          [box](const Value& x, const Value& part) { return box.Set(x, part); }, is_present};
}

Value Rows::Read(const Value& x) const { return Select(is_present, get(x), 0); }

Value Rows::Write(const Value& x, const Value& part) const {
  return set(x, Select(is_present, part, get(x)));
}

Value Rows::Add(const Value& x, const Value& part) const {
  Value old = get(x);
  return set(x, old + Select(is_present, SumTo(part, old.shape()), 0));
}

Attended AttendInTiles(const Attention& whole, const std::vector<Walk>& walks, Values& extras) {
  const Value& query = whole.query;
  Value unseen = PerQuery(query, -kInfinity, WideDType(query.dtype()), 1);
  Values results = {PerQuery(query, 0, query.dtype(), whole.value.size(-1)), unseen, unseen};
  for (const Walk& walk : walks) {
    auto add_strip = [&](const Value& number, const Values& all) -> Values {
      Strip strip = walk.strip(number);
      auto [out, logsumexp, peak] = AttendStrip(whole, strip, walk.least_tiles, extras);
      const Rows& rows = strip.queries;
      return {rows.Write(all[0], out), rows.Write(all[1], logsumexp), rows.Write(all[2], peak)};
    };
    results = FoldRounds(walk.strip_count, walk.least_strips, results, extras, add_strip);
  }
  return {results[0], results[1], results[2]};
}

Values GradientsInTiles(const Attention& whole, const std::vector<Walk>& walks,
                        const Upstream& upstream, Values& extras) {
  Values grads = {FullLike(whole.query, 0), WideZeros(whole.key), WideZeros(whole.value)};
  for (const Walk& walk : walks) {
    auto add_strip = [&](const Value& number, const Values& sums) {
      return AddStripGradients(whole, walk.strip(number), walk.least_tiles, upstream, sums, extras);
    };
    grads = FoldRounds(walk.strip_count, walk.least_strips, grads, extras, add_strip);
  }
  return {grads[0], Convert(grads[1], whole.key.dtype()), Convert(grads[2], whole.value.dtype())};
}

}  // namespace torch_tpu::lower
