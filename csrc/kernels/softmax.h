// Turns a tile's scores into coded weights, and folds the tile into the running softmax.
#pragma once

#include "kernels/codec.h"

namespace attn8 {
namespace {

// The running level trails the maximum by up to this much, so that the sums are seldom rescaled.
constexpr float kLevelSlack = 8;

// Beside one strong key, a flat tail can round all one way. A row's 8-bit codes have drifted when
// their sum is off by more than chance explains, and by more than this share of the row so far.
constexpr float kDriftByChance = 8;
constexpr float kHarmlessDrift = 0.02f;
// The top code of the fractions that then get a product of their own. It fits every norm limit.
constexpr float kFractionCode = 31;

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
inline Floats weight_of(const float* score, Floats top) {
  return exp2<C::kExpDegree, C::kMaxWeightCode>(load(score) - top);
}

template <class C>
inline Floats weight_as_multiplied(Floats weight) {
  constexpr float kLift = C::kMaxWeightCode / kLargestE4m3;
  return C::kFp8Weights ? round_to_e4m3(weight * (1 / kLift)) * kLift : weight;
}

// Packs code(key) for every key, and returns the sum of 8-bit codes.
template <class C, class Code>
[[gnu::always_inline]] inline Floats pack_weights(int keys, int32_t* words, Code code) {
  constexpr int kTerms = C::kTermsPerWord;
  typename C::Sums total{};
#pragma GCC unroll 2
  for (int j = 0; j < keys; j += kTerms) {
    Floats terms[kTerms];
#pragma GCC unroll 4
    for (int t = 0; t < kTerms; ++t) terms[t] = code(j, t);
    const Ints word = C::pack_unsigned(terms);
    store(words + j / kTerms * kStrip, word);
    if constexpr (kTerms == 4) total = C::dot(total, word, splat(0x01010101));
  }
  return C::total(total);
}

template <int kCount>
inline Floats sum_of(const Floats (&terms)[kCount]) {
  Floats sum = terms[0];
  for (int i = 1; i < kCount; ++i) sum += terms[i];
  return sum;
}

struct LaneCoding {
  Floats top, gain;  // A code is weight_of(score, top) * gain.
  bool drifted;
};

template <class C, bool kAnyPlain>
inline LaneCoding softmax_lanes(int lane, Scores& scores, const ValueSizes& sizes,
                                RunningRows& rows, Weights& weights) {
  constexpr int kTerms = C::kTermsPerWord;
  const int keys = scores.keys;
  float* const values = scores.values + lane;
  const float* const centred_masses = sizes.centred_mass + scores.first;
  const float* const plain_masses = sizes.plain_mass + scores.first;
  const Floats top = max(splat(kLowest), load(scores.top + lane));

  // With few registers, a second chain of sums would push the constants out.
  constexpr int kChains = kVectorRegisters / 16;
  // The masses sum unrounded weights, so that a tail which rounds to zero still counts.
  Floats centred[kChains] = {}, unrounded[kChains] = {}, plain = {};
  const auto weigh = [&](int j, int t) __attribute__((always_inline)) {
    const Floats weight = weight_of<C>(values + (j + t) * kStrip, top);
    centred[t % kChains] += weight * centred_masses[j + t];
    if constexpr (kAnyPlain) plain += weight * plain_masses[j + t];
    if constexpr (kTerms == 4) unrounded[t % kChains] += weight;
    return weight_as_multiplied<C>(weight);
  };
  Floats gain = splat(1.0f), rounded;
  if constexpr (C::kMaxValueNorm == 0) {
    rounded = pack_weights<C>(keys, weights.words + lane, weigh);
  } else {
    AccumulatorNorms<C, C::kAccumulators> norms;
    for (int j = 0; j < keys; j += kTerms) {
#pragma GCC unroll 4
      for (int t = 0; t < kTerms; ++t) {
        const Floats weight = weigh(j, t);
        norms.add(t, weight);
        store(values + (j + t) * kStrip, weight);
      }
    }
    // A whole code for the largest weight leaves that one exact.
    constexpr float kTop = C::kMaxWeightCode;
    gain = floor(C::kMaxValueNorm * kTop / sqrt(max(norms.largest(), splat(kTop * kTop)))) / kTop;
    rounded = pack_weights<C>(keys, weights.words + lane,
                              [&](int j, int t) { return load(values + (j + t) * kStrip) * gain; });
  }

  const Floats tile_level = load(scores.level + lane);
  const Floats level = raise_level(tile_level, lane, rows);
  const Floats share = exp2<5>((tile_level - level) * kLog2E + load(scores.lift + lane));
  const Floats added_centred = sum_of(centred) * share, added_plain = plain * share;
  const Floats centred_mass = load(rows.centred_mass + lane) + added_centred;
  const Floats plain_mass = load(rows.plain_mass + lane) + added_plain;
  store(weights.steps + lane, share / gain);
  store(rows.centred_mass + lane, centred_mass);
  store(rows.plain_mass + lane, plain_mass);
  if constexpr (kTerms != 4) return {top, gain, false};

  const Floats due = sum_of(unrounded) * gain, drift = abs(due - rounded);
  const Ints harmful =
      drift * (added_centred + added_plain) > kHarmlessDrift * due * (centred_mass + plain_mass);
  return {top, gain, any((drift > kDriftByChance) & harmful)};
}

// Codes each weight as a whole part and a fraction.
template <class C>
inline void split_weights(int lane, const Scores& scores, const LaneCoding& coding,
                          Weights* parts) {
  const auto code = [&](int j, int t) {
    const float* const value = scores.values + (j + t) * kStrip + lane;
    return C::kMaxValueNorm == 0 ? weight_of<C>(value, coding.top) : load(value) * coding.gain;
  };
  pack_weights<C>(scores.keys, parts[0].words + lane,
                  [&](int j, int t) { return floor(code(j, t)); });
  pack_weights<C>(scores.keys, parts[1].words + lane,
                  [&](int j, int t) { return (code(j, t) - floor(code(j, t))) * kFractionCode; });
  store(parts[1].steps + lane, load(parts[0].steps + lane) / kFractionCode);
}

template <class C>
int softmax(Scores& scores, const ValueSizes& sizes, RunningRows& rows, Weights* parts) {
  parts[0].keys = parts[1].keys = scores.keys;
  LaneCoding codings[kStripVectors];
  for (int v = 0; v < kStripVectors; ++v) {
    codings[v] = sizes.any_plain
                     ? softmax_lanes<C, true>(v * kLanes, scores, sizes, rows, parts[0])
                     : softmax_lanes<C, false>(v * kLanes, scores, sizes, rows, parts[0]);
  }
  if constexpr (C::kTermsPerWord == 4) {
    if (codings[0].drifted || codings[1].drifted) {
      for (int v = 0; v < kStripVectors; ++v)
        split_weights<C>(v * kLanes, scores, codings[v], parts);
      return 2;
    }
  }
  return 1;
}

}  // namespace
}  // namespace attn8
