// Exact attention, in float32, for the sample of rows that a tolerance is measured on.
#pragma once

#include "kernels/direct.h"

namespace attn8 {
namespace {

constexpr int kSampleVectors = kSampleRows / kLanes;

template <int kTokens>
[[gnu::always_inline]] inline void score_some(const float* columns, const float* tokens, int stride,
                                              float* scores) {
  Floats sums[kTokens][kSampleVectors] = {};
  for (int c = 0; c < stride; ++c) {
#pragma GCC unroll 8
    for (int v = 0; v < kSampleVectors; ++v) {
      const Floats column = load(columns + c * kSampleRows + v * kLanes);
#pragma GCC unroll 8
      for (int t = 0; t < kTokens; ++t) sums[t][v] += column * tokens[t * stride + c];
    }
  }
#pragma GCC unroll 8
  for (int t = 0; t < kTokens; ++t) {
#pragma GCC unroll 8
    for (int v = 0; v < kSampleVectors; ++v)
      store(scores + t * kSampleRows + v * kLanes, sums[t][v]);
  }
}

inline void score_sample(const float* columns, const float* tokens, int stride, int count,
                         float* scores) {
  constexpr int kTokens = kVectorRegisters / 2 / kSampleVectors;
  static_assert(kGroup % kTokens == 0);
  for (int j = 0; j < count; j += kTokens)
    score_some<kTokens>(columns, tokens + j * stride, stride, scores + j * kSampleRows);
}

inline void survey_sample(const SampleScores& sample, float* tops, float* totals) {
  for (int lane = 0; lane < kSampleRows; lane += kLanes) {
    const Ints limits = load(sample.limits + lane);
    Floats top = splat(kLowest), total{};
    for (int j = 0; j < sample.count; ++j) {
      const Floats score = load(sample.scores + j * kSampleRows + lane);
      const Ints visible = sample.ranks[j] < limits;
      top = max(top, visible ? score : splat(kLowest));
      total += visible ? score : Floats{};
    }
    store(tops + lane, top);
    store(totals + lane, total);
  }
}

inline void weigh_sample(const SampleScores& sample, const float* tops, float* weights,
                         int64_t stride) {
  for (int lane = 0; lane < kSampleRows; lane += kLanes) {
    const Ints limits = load(sample.limits + lane);
    const Floats top = load(tops + lane);
    for (int j = 0; j < sample.count; j += kLanes) {
      transpose(
          [&](int i) {
            const Floats score = load(sample.scores + (j + i) * kSampleRows + lane);
            return sample.ranks[j + i] < limits ? exp2<5>(score - top) : Floats{};
          },
          [&](int i, Floats x) { store(weights + (lane + i) * stride + j, x); });
    }
  }
}

template <int kVectors>
[[gnu::always_inline]] inline int add_columns(const float* weights, int count, const float* values,
                                              int stride, int c, float* sums) {
  for (; c + kVectors * kLanes <= stride; c += kVectors * kLanes) {
    Floats part[kVectors];
    for (int v = 0; v < kVectors; ++v) part[v] = load(sums + c + v * kLanes);
    for (int j = 0; j < count; ++j) {
      for (int v = 0; v < kVectors; ++v)
        part[v] += weights[j] * load(values + j * stride + c + v * kLanes);
    }
    for (int v = 0; v < kVectors; ++v) store(sums + c + v * kLanes, part[v]);
  }
  return c;
}

inline void add_rows(const float* weights, int count, const float* values, int stride,
                     float* sums) {
  int c = add_columns<8>(weights, count, values, stride, 0, sums);
  c = add_columns<4>(weights, count, values, stride, c, sums);
  add_columns<kRowAlign / kLanes>(weights, count, values, stride, c, sums);
}

inline void total_groups(const float* weights, int groups, float* sums, float* tops) {
  for (int first = 0; first < groups; first += kLanes) {
    Floats sum{}, top{};
    for (int j = 0; j < kGroup; j += kLanes) {
      transpose([&](int i) { return load(weights + std::min(first + i, groups - 1) * kGroup + j); },
                [&](int, Floats x) {
                  sum += x;
                  top = max(top, x);
                });
    }
    store(sums + first, sum);
    store(tops + first, top);
  }
}

}  // namespace
}  // namespace attn8
