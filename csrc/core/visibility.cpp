#include "core/visibility.h"

#include <algorithm>
#include <cmath>

namespace attn8 {

Visibility::Visibility(const Problem& problem, const Sequence& sequence, int64_t query_head)
    : kernel_(*problem.kernel),
      mask_(problem.mask.matrix(sequence.index, query_head)),
      queries_(sequence.queries),
      keys_(sequence.keys),
      low_(problem.diagonal(sequence) - problem.left),
      high_(problem.diagonal(sequence) + problem.right),
      capped_(problem.softcap != 0) {}

Range Visibility::tiles(Range queries) const {
  const int64_t begin = std::max<int64_t>(0, queries.begin + low_);
  const int64_t end = std::min(keys_, queries.end + high_);
  return begin < end ? Range{begin / kTile, ceil_div(end, kTile)} : Range{0, 0};
}

// The keys of the tile from where the first query's band begins to where the last one's ends.
KeyBits Visibility::band(int64_t first_query, int64_t last_query, int64_t tile) const {
  const int64_t start = tile * kTile;
  return first_bits(std::min(keys_, last_query + high_ + 1) - start) &
         ~first_bits(first_query + low_ - start);
}

Matrix Visibility::mask_at(int64_t query, int64_t tile) const {
  Matrix corner = mask_;
  corner.data = mask_.at(query, tile * kTile);
  return corner;
}

int Visibility::keys_in(int64_t tile) const {
  return static_cast<int>(std::min<int64_t>(kTile, keys_ - tile * kTile));
}

void Visibility::read_rows(Range queries, int64_t tile, float floor, bool use_mask,
                           KeyBits* rows) const {
  const int count = static_cast<int>(queries.size());
  if (use_mask) {
    const int distinct = mask_.row_stride == 0 ? 1 : count;
    kernel_.read_visible(mask_at(queries.begin, tile), distinct, keys_in(tile), floor, rows);
    std::fill(rows + distinct, rows + count, rows[0]);
  } else {
    std::fill_n(rows, count, first_bits(keys_in(tile)));
  }
  if (band(queries.end - 1, queries.begin, tile) == first_bits(keys_in(tile))) return;
  for (int i = 0; i < count; ++i) rows[i] &= band(queries.begin + i, queries.begin + i, tile);
}

void Visibility::mark_seen(float floor, std::vector<KeyBits>& seen) const {
  const Range reach = tiles({0, queries_});
  for (int64_t tile = reach.begin; tile < reach.end; ++tile) {
    const KeyBits possible = band(0, queries_ - 1, tile);
    if (!mask_ || mask_.row_stride == 0) {
      KeyBits allowed = possible;
      if (mask_) kernel_.read_visible(mask_at(0, tile), 1, keys_in(tile), floor, &allowed);
      seen[tile] |= allowed & possible;
      continue;
    }
    // From the last query back: in a causal mask, that one sees every key.
    const int64_t first = std::max<int64_t>(0, tile * kTile - high_);
    int64_t end = std::min(queries_, (tile + 1) * kTile - low_);
    for (; end > first && (possible & ~seen[tile]); end -= kMaxStrip) {
      const Range queries{std::max(first, end - kMaxStrip), end};
      KeyBits rows[kMaxStrip];
      read_rows(queries, tile, floor, true, rows);
      for (int i = 0; i < queries.size(); ++i) seen[tile] |= rows[i];
    }
  }
}

void Visibility::look_at_bias(Range queries, int64_t tile, Lookahead& lookahead) const {
  if (mask_.row_stride == 0 || mask_.dtype == Dtype::kBool || queries.end > queries_) return;
  lookahead.add(mask_at(queries.begin, tile), queries.size(), keys_in(tile));
}

void Visibility::read_one(int64_t query, int64_t tile, DirectRow& row) const {
  read_rows({query, query + 1}, tile, -INFINITY, static_cast<bool>(mask_), &row.visible);
  if (mask_ && mask_.dtype != Dtype::kBool) row.bias = mask_at(query, tile);
}

TileView Visibility::read(Range queries, int64_t tile, KeyBits present, TileMask& mask) const {
  const int count = static_cast<int>(queries.size());
  const bool boolean = mask_ && mask_.dtype == Dtype::kBool;
  BiasKind bias = BiasKind::kZero;
  if (mask_ && !boolean) {
    bias = kernel_.read_bias(mask_at(queries.begin, tile), count, keys_in(tile), mask);
    if (bias == BiasKind::kHidden) return {0, false};
  }
  mask.has_bias = bias != BiasKind::kZero;
  mask.sizes_join_late = capped_ || (mask.has_bias && bias != BiasKind::kMild);
  mask.hides = mask.sizes_join_late && ~present;
  const bool faint = bias == BiasKind::kFaint;
  const bool within_band = !(present & ~band(queries.end - 1, queries.begin, tile));
  if (!boolean && within_band && !mask.hides) return {present, faint};

  KeyBits rows[kMaxStrip] = {}, some = 0, all = present;
  read_rows(queries, tile, 0, boolean, rows);
  for (int i = 0; i < count; ++i) {
    some |= rows[i];
    all &= rows[i];
  }
  mask.hides |= all != present;
  for (int i = 0; mask.hides && i < kMaxStrip; ++i) {
    mask.visible[0][i] = static_cast<int32_t>(rows[i] & present);
    mask.visible[1][i] = static_cast<int32_t>((rows[i] & present) >> 32);
  }
  return {some & present, faint};
}

}  // namespace attn8
