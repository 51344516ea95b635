// Attention for a few queries, straight from the stored keys and values, in float32.
#pragma once

#include "kernels/pages.h"

namespace attn8 {
namespace {

// Lane i of the result is the sum of the lanes of vector i.
template <int kBlock = kLanes / 2>
[[gnu::always_inline]] inline Floats sums_of_lanes(Floats (&x)[kLanes]) {
#pragma GCC unroll 8
  for (int i = 0; i < kBlock; ++i) {
    x[i] = shuffle<PairBlocks<kBlock, 0>>(x[i], x[i + kBlock]) +
           shuffle<PairBlocks<kBlock, 1>>(x[i], x[i + kBlock]);
  }
  if constexpr (kBlock > 1) return sums_of_lanes<kBlock / 2>(x);
  return x[0];
}

// The products of one query with kLanes tokens.
[[gnu::always_inline]] inline Floats dot_rows(const float* query, const TokenRows& keys,
                                              int width) {
  Floats partial[kLanes] = {};
  for (int c = 0; c < width; c += kLanes) {
    const Floats channels = load(query + c);
#pragma GCC unroll 16
    for (int j = 0; j < kLanes; ++j) partial[j] += channels * keys.at(j, c);
  }
  return sums_of_lanes(partial);
}

template <int kDistance = kLanes / 2>
inline float largest_lane(Floats x) {
  if constexpr (kDistance == 0) {
    return x[0];
  } else {
    return largest_lane<kDistance / 2>(max(x, shuffle<Neighbour<kDistance>>(x, x)));
  }
}

// Turns a row's scores into weights, and returns the factor for its earlier sums.
inline float weigh_row(const DirectTile& tile, DirectRow& row, float* scores) {
  alignas(64) float bias[kTile];
  const bool adjusted = row.bias || ~row.visible || tile.softcap != 0;
  // Only a page's codes are multiplied with the weights of hidden keys.
  const int keys = tile.value_block.has_codes() ? kTile : std::bit_width(row.visible);
  if (row.bias) std::fill_n(bias, kTile, 0.0f);
  if (row.bias) decode_row(row.bias, 0, std::bit_width(row.visible), bias);
  Floats top = splat(row.level);
  for (int j = 0; j < keys; j += kLanes) {
    Floats score = load(scores + j);
    if (adjusted) {
      if (tile.softcap != 0) score = tile.softcap * tanh(score / tile.softcap);
      if (row.bias) score += load(bias + j);
      score = lanes_of(row.visible >> j) ? score : splat(-kInfinity);
      store(scores + j, score);
    }
    top = max(score, top);
  }
  const float level = largest_lane(top);
  Floats mass{};
  for (int j = 0; j < keys; j += kLanes) {
    const Floats weights = exp2<5>((load(scores + j) - level) * kLog2E);
    store(scores + j, weights);
    mass += weights;
  }
  const float shrink = exp2<5>(splat((row.level - level) * kLog2E))[0];
  row.level = level;
  row.mass = row.mass * shrink + sum_of_lanes(mass);
  return shrink;
}

// Only visible keys are touched, so that a hidden NaN stays hidden.
template <int kVectors>
[[gnu::always_inline]] inline void add_values(const float* weights, const DirectRow& row,
                                              const TokenRows* values, int c, float shrink) {
  Floats part[kVectors];
  for (int v = 0; v < kVectors; ++v) part[v] = load(row.sums + c + v * kLanes) * shrink;
  for (KeyBits visible = row.visible; visible; visible &= visible - 1) {
    const unsigned j = std::countr_zero(visible);
    for (int v = 0; v < kVectors; ++v)
      part[v] += weights[j] * values[j / kLanes].at(j % kLanes, c + v * kLanes);
  }
  for (int v = 0; v < kVectors; ++v) store(row.sums + c + v * kLanes, part[v]);
}

inline void score_tokens(const DirectTile& tile, const DirectRow* rows, int count,
                         float (*scores)[kTile], float* work) {
  const Tokens& keys = tile.keys;
  const int width = keys.rows->width;
  const int end = tile.value_block.has_codes() ? kTile : std::bit_width(keys.present);
  for (int j = 0; j < end; j += kLanes) {
    const TokenRows own = token_rows(keys, j, work);
    for (int c = 0; c < width; c += kRowAlign)
      prefetch_tokens(own, keys.rows->stored.row_stride, c);
    for (int i = j; !tile.value_block.has_codes() && i < std::min(end, j + kLanes); ++i)
      prefetch_row(tile.values.rows->row(tile.values.first + i), 0, tile.values.rows->width);
    for (int r = 0; r < count; ++r) store(scores[r] + j, dot_rows(rows[r].query, own, width));
  }
}

inline void add_tokens(const Tokens& values, const float (*weights)[kTile], const float* shrinks,
                       const DirectRow* rows, int count, float* work) {
  const int width = round_up(values.rows->width, kLanes);
  TokenRows own[kTile / kLanes];
  for (int j = 0; j < kTile && values.present >> j; j += kLanes)
    own[j / kLanes] = token_rows(values, j, work + j * round_up(width, kRowAlign));
  for (int r = 0; r < count; ++r) {
    int c = 0;
    for (; c + 8 * kLanes <= width; c += 8 * kLanes)
      add_values<8>(weights[r], rows[r], own, c, shrinks[r]);
    for (; c + 4 * kLanes <= width; c += 4 * kLanes)
      add_values<4>(weights[r], rows[r], own, c, shrinks[r]);
    for (; c + 2 * kLanes <= width; c += 2 * kLanes)
      add_values<2>(weights[r], rows[r], own, c, shrinks[r]);
    for (; c < width; c += kLanes) add_values<1>(weights[r], rows[r], own, c, shrinks[r]);
  }
}

// The query of a row: scaled, and padded with zeros.
inline void read_query(const Rows& queries, int64_t token, float scale, float* out) {
  read_row(queries, token, out);
  for (int c = 0; c < queries.width; c += kLanes) store(out + c, load(out + c) * scale);
}

inline float attend_direct(const DirectTile& tile, DirectRow* rows, int count, float* work) {
  alignas(64) float scores[kMostDirectRows][kTile];
  float shrinks[kMostDirectRows], variance = 0;
  if (tile.key_block.has_codes()) {
    variance = score_block(tile, rows, count, scores);
  } else {
    score_tokens(tile, rows, count, scores, work);
  }
  for (int r = 0; r < count; ++r) shrinks[r] = weigh_row(tile, rows[r], scores[r]);
  if (tile.value_block.has_codes()) {
    add_block(tile, scores, shrinks, rows, count);
  } else {
    add_tokens(tile.values, scores, shrinks, rows, count, work);
  }
  return variance;
}

}  // namespace
}  // namespace attn8
