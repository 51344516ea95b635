// Applies soft cap and masks to a tile of scores. Most tiles of most calls need none of this.
#pragma once

#include <algorithm>

#include "kernels/masks.h"

namespace attn8 {
namespace {

// Replaces each score of kLanes queries by change(key, score).
template <class Change>
inline void update(float* values, int keys, Change change) {
#pragma GCC unroll 2
  for (int j = 0; j < keys; ++j) store(values + j * kStrip, change(j, load(values + j * kStrip)));
}

inline Floats highest(const float* values, int keys) {
  Floats top[4] = {splat(-kInfinity), splat(-kInfinity), splat(-kInfinity), splat(-kInfinity)};
  for (int j = 0; j < keys; j += 4) {
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i) top[i] = max(top[i], load(values + (j + i) * kStrip));
  }
  return max(max(top[0], top[1]), max(top[2], top[3]));
}

// The product assumed that every token was centred.
inline void correct_uncentred(const Adjustments& a, int lane, float* values, int keys) {
  const Floats query_terms = load(a.query_terms + lane);
  const Ints uncentred_query = lanes_of(a.uncentred_queries >> lane);
  update(values, keys, [&](int j, Floats score) {
    if (a.uncentred_keys >> j & 1) score -= query_terms;
    return uncentred_query ? score - a.key_terms[j] : score;
  });
}

inline void cap(const Adjustments& a, int lane, float* values, int keys) {
  const Floats query_terms = load(a.query_terms + lane);
  const float limit = a.softcap * kLog2E, inverse = 1 / limit;
  update(values, keys,
         [&](int, Floats score) { return limit * tanh((score + query_terms) * inverse); });
}

// A selection, not a sum, so that a hidden NaN stays hidden.
inline void hide(const TileMask& mask, int lane, float* values, int keys) {
  for (int first = 0; first < keys; first += 32) {
    const Words visible = Words(load(mask.visible[first / 32] + lane));
    update(values + first * kStrip, std::min(32, keys - first), [&](int j, Floats score) {
      return Ints(visible << (31 - j)) < 0 ? score : splat(-kInfinity);
    });
  }
}

// Replaces each score by join(score, bias), and returns the highest.
template <class Join>
inline Floats join_bias(const TileMask& mask, int lane, float* values, int keys, Join join) {
  const char* const bias = mask.bias + lane * mask.bias_stride;
  const int64_t stride = mask.bias_stride;
  Floats top[2] = {splat(-kInfinity), splat(-kInfinity)};
  for (int j = 0; j < keys; j += kLanes) {
    transpose([&](int i) { return load_as<Floats>(bias + i * stride + 4 * j); },
              [&](int i, Floats of_key) {
                if (kLanes > kKeyAlign && j + i >= keys) return;
                const Floats score = join(load(values + (j + i) * kStrip), of_key);
                store(values + (j + i) * kStrip, score);
                top[i % 2] = max(top[i % 2], score);
              });
  }
  return max(top[0], top[1]);
}

// Leaves the scores in natural units: the lowest finite bias has no float in units of log2.
inline Floats add_any_bias(const TileMask& mask, int lane, float* values, int keys) {
  return join_bias(mask, lane, values, keys, [](Floats score, Floats bias) {
    return bias == -kInfinity ? bias : score * kLn2 + bias;
  });
}

inline Floats add_mild_bias(const TileMask& mask, int lane, float* values, int keys) {
  return join_bias(mask, lane, values, keys,
                   [](Floats score, Floats bias) { return score + bias * kLog2E; });
}

// The sizes of V join after the level is taken out, or a huge bias would swallow them.
inline void add_sizes(const float* log2_size, Floats level, float* values, int keys) {
  update(values, keys, [&](int j, Floats score) {
    return score == -kInfinity ? score : (score - level) * kLog2E + log2_size[j];
  });
}

inline void adjust(const Adjustments& adjustments, Scores& scores) {
  const Adjustments a = adjustments;
  const int keys = scores.keys;
  for (int lane = 0; lane < kStrip; lane += kLanes) {
    float* const values = scores.values + lane;
    if (a.uncentred_queries | a.uncentred_keys) correct_uncentred(a, lane, values, keys);
    if (a.softcap != 0) cap(a, lane, values, keys);
    Floats top{};
    if (a.mask->has_bias) {
      top = (a.log2_size ? add_any_bias : add_mild_bias)(*a.mask, lane, values, keys);
    } else if (a.log2_size) {
      update(values, keys, [](int, Floats score) { return score * kLn2; });
    }
    if (a.mask->hides) hide(*a.mask, lane, values, keys);
    if (a.mask->hides || !a.mask->has_bias) top = highest(values, keys);
    Floats level = top * kLn2;
    if (a.log2_size) {
      level = top;
      add_sizes(a.log2_size, level, values, keys);
      top = highest(values, keys);
      store(scores.lift + lane, top);
    }
    store(scores.top + lane, top);
    store(scores.level + lane, level);
  }
}

}  // namespace
}  // namespace attn8
