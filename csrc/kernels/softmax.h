// Turns a tile's scores into coded weights, and folds the tile into the running softmax.
#pragma once

#include "kernels/codec.h"

namespace attn8 {
namespace {

// The running level trails the maximum by up to this much, so that the sums are seldom rescaled.
constexpr float kLevelSlack = 8;

// Raises the level of the rows that this tile towers over, and returns the level of all.
inline Floats raise_level(Floats tile_level, int lane, RunningRows& rows) {
  const Floats old_level = load(rows.level + lane);
  const Ints rises = tile_level > old_level + kLevelSlack;
  if (!any(rises)) return old_level;
  const Floats level = rises ? tile_level : old_level;
  store(rows.level + lane, level);
  const Floats centred = load(rows.centred_mass + lane), plain = load(rows.plain_mass + lane);
  if (!any(centred + plain != 0.0f)) return level;

  const Floats shrink = exp2<5>((old_level - level) * kLog2E);
  store(rows.centred_mass + lane, centred * shrink);
  store(rows.plain_mass + lane, plain * shrink);
  float* const sums = rows.sums + lane;
  for (int c = 0, width = rows.width; c < width; ++c) {
    store(sums + c * kStrip, load(sums + c * kStrip) * shrink);
  }
  return level;
}

template <class C>
inline Floats weight_as_multiplied(Floats weight) {
  constexpr float kLift = C::kMaxWeightCode / kLargestE4m3;
  return C::kFp8Weights ? round_to_e4m3(weight * (1 / kLift)) * kLift : weight;
}

// Codes weights whose largest is kMaxWeightCode within the norm limit; returns the step.
template <class C>
inline Floats pack_within_norm(const float* weights, int keys, Floats squared_norm,
                               int32_t* words) {
  constexpr float kTop = C::kMaxWeightCode;
  // A whole code for the largest weight keeps a flat row free of rounding bias.
  const Floats top_code =
      floor(C::kMaxValueNorm * kTop / sqrt(max(squared_norm, splat(kTop * kTop))));
  const Floats gain = top_code * (1 / kTop);
  for (int j = 0; j < keys; j += C::kTermsPerWord) {
    Floats terms[C::kTermsPerWord];
    for (int t = 0; t < C::kTermsPerWord; ++t) terms[t] = load(weights + (j + t) * kStrip) * gain;
    store(words + j / C::kTermsPerWord * kStrip, C::pack_unsigned(terms));
  }
  return 1.0f / gain;
}

template <class C, bool kAnyPlain>
inline void softmax_lanes(int lane, Scores& scores, const ValueSizes& sizes, RunningRows& rows,
                          Weights& weights) {
  constexpr int kTerms = C::kTermsPerWord;
  constexpr bool kNormLimited = C::kMaxValueNorm > 0;
  const int keys = scores.keys;
  float* const values = scores.values + lane;
  int32_t* const words = weights.words + lane;
  const Floats top = max(splat(kLowest), load(scores.top + lane));

  // The masses sum unrounded weights, so that a tail which rounds to zero still counts.
  Floats centred[2] = {}, plain = {};
  AccumulatorNorms<C> norms;
#pragma GCC unroll 2
  for (int j = 0; j < keys; j += kTerms) {
    Floats terms[kTerms];
#pragma GCC unroll 4
    for (int t = 0; t < kTerms; ++t) {
      float* const value = values + (j + t) * kStrip;
      const Floats weight = exp2<C::kExpDegree, C::kMaxWeightCode>(load(value) - top);
      centred[t % 2] += weight * sizes.centred_mass[j + t];
      if constexpr (kAnyPlain) plain += weight * sizes.plain_mass[j + t];
      if constexpr (kNormLimited) {
        norms.add(t, weight);
        store(value, weight);
      }
      terms[t] = weight_as_multiplied<C>(weight);
    }
    if constexpr (!kNormLimited) store(words + j / kTerms * kStrip, C::pack_unsigned(terms));
  }
  Floats step = splat(1.0f);
  if constexpr (kNormLimited) step = pack_within_norm<C>(values, keys, norms.largest(), words);

  const Floats tile_level = load(scores.level + lane);
  const Floats level = raise_level(tile_level, lane, rows);
  const Floats share = exp2<5>((tile_level - level) * kLog2E + load(scores.lift + lane));
  store(weights.steps + lane, step * share);
  store(rows.centred_mass + lane,
        load(rows.centred_mass + lane) + (centred[0] + centred[1]) * share);
  if constexpr (kAnyPlain)
    store(rows.plain_mass + lane, load(rows.plain_mass + lane) + plain * share);
}

template <class C>
void softmax(Scores& scores, const ValueSizes& sizes, RunningRows& rows, Weights& weights) {
  weights.keys = scores.keys;
  for (int lane = 0; lane < kStrip; lane += kLanes) {
    if (sizes.any_plain) {
      softmax_lanes<C, true>(lane, scores, sizes, rows, weights);
    } else {
      softmax_lanes<C, false>(lane, scores, sizes, rows, weights);
    }
  }
}

}  // namespace
}  // namespace attn8
