// Attention for a few queries, straight from the stored keys and values, in float32.
#pragma once

#include "kernels/pages.h"

namespace attn8 {
namespace {

// The products of one query with kLanes padded rows.
inline Floats dot_rows(const float* query, const float* rows, int stride) {
  Floats partial[kLanes] = {}, by_row[kLanes];
  for (int c = 0; c < stride; c += kLanes) {
    const Floats channels = load(query + c);
#pragma GCC unroll 16
    for (int j = 0; j < kLanes; ++j) partial[j] += channels * load(rows + j * stride + c);
  }
  transpose(reinterpret_cast<float*>(partial), kLanes, reinterpret_cast<float*>(by_row), kLanes);
  for (int half = kLanes / 2; half > 0; half /= 2) {
    for (int i = 0; i < half; ++i) by_row[i] += by_row[i + half];
  }
  return by_row[0];
}

// Turns a row's scores into weights, and returns the factor for its earlier sums.
inline float weigh_row(const DirectTile& tile, DirectRow& row, float* scores) {
  alignas(64) float bias[kTile];
  const bool adjusted = row.bias || ~row.visible || tile.softcap != 0;
  // Only a page's codes are multiplied with the weights of hidden keys.
  const int keys = tile.value_block.has_codes() ? kTile : std::bit_width(row.visible);
  if (adjusted) std::fill_n(bias, kTile, 0.0f);
  if (row.bias) decode_row(row.bias, 0, std::bit_width(row.visible), bias);
  Floats top = splat(row.level);
  for (int j = 0; j < keys; j += kLanes) {
    Floats score = load(scores + j);
    if (adjusted) {
      if (tile.softcap != 0) score = tile.softcap * tanh(score / tile.softcap);
      score = lanes_of(row.visible >> j) ? score + load(bias + j) : splat(-kInfinity);
      store(scores + j, score);
    }
    top = max(score, top);
  }
  float level = top[0];
  for (int i = 1; i < kLanes; ++i) level = std::max(level, top[i]);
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
inline void add_values(const float* weights, KeyBits visible, const float* values, int stride,
                       float shrink, float* sums) {
  Floats part[kVectors];
  for (int v = 0; v < kVectors; ++v) part[v] = load(sums + v * kLanes) * shrink;
  for (; visible; visible &= visible - 1) {
    const int j = std::countr_zero(visible);
    for (int v = 0; v < kVectors; ++v)
      part[v] += weights[j] * load(values + j * stride + v * kLanes);
  }
  for (int v = 0; v < kVectors; ++v) store(sums + v * kLanes, part[v]);
}

inline void score_tokens(const Tokens& keys, const DirectRow* rows, int count,
                         float (*scores)[kTile], float* work) {
  const int stride = round_up(keys.rows->width, kRowAlign);
  for (int j = 0; j < kTile; j += kLanes) {
    const bool present = keys.present >> j & first_bits(kLanes);
    if (present) read_tokens(keys, j, work);
    for (int r = 0; r < count; ++r)
      store(scores[r] + j, present ? dot_rows(rows[r].query, work, stride) : Floats{});
  }
}

inline void add_tokens(const Tokens& values, const float (*weights)[kTile], const float* shrinks,
                       const DirectRow* rows, int count, float* work) {
  const int stride = round_up(values.rows->width, kRowAlign);
  for (int j = 0; j < kTile && values.present >> j; j += kLanes)
    read_tokens(values, j, work + j * stride);
  for (int r = 0; r < count; ++r) {
    const DirectRow& row = rows[r];
    int c = 0;
    for (; c + 8 * kLanes <= stride; c += 8 * kLanes)
      add_values<8>(weights[r], row.visible, work + c, stride, shrinks[r], row.sums + c);
    for (; c + 4 * kLanes <= stride; c += 4 * kLanes)
      add_values<4>(weights[r], row.visible, work + c, stride, shrinks[r], row.sums + c);
    for (; c < stride; c += kLanes)
      add_values<1>(weights[r], row.visible, work + c, stride, shrinks[r], row.sums + c);
  }
}

inline float attend_direct(const DirectTile& tile, DirectRow* rows, int count, float* work) {
  alignas(64) float scores[kMostDirectRows][kTile];
  float shrinks[kMostDirectRows], variance = 0;
  if (tile.key_block.has_codes()) {
    variance = score_block(tile, rows, count, scores);
  } else {
    score_tokens(tile.keys, rows, count, scores, work);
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
