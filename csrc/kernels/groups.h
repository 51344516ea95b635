// Sorts tokens into groups, and rates a strip's groups of keys.
#pragma once

#include "kernels/adjust.h"
#include "kernels/pack_values.h"
#include "kernels/sample.h"

namespace attn8 {
namespace {

// The sum of each of kLanes vectors.
template <class Get>
[[gnu::always_inline]] inline Floats sums_of(Get get) {
  Floats sums[2] = {};
  transpose(get, [&](int i, Floats x) { sums[i % 2] += x; });
  return sums[0] + sums[1];
}

template <class Get>
[[gnu::always_inline]] inline Floats maxima_of(Get get) {
  Floats tops[2] = {splat(-kInfinity), splat(-kInfinity)};
  transpose(get, [&](int i, Floats x) { tops[i % 2] = max(tops[i % 2], x); });
  return max(tops[0], tops[1]);
}

inline void gather(const Rows& source, const int32_t* tokens, int count, float* out, float* sizes) {
  constexpr int kAhead = 16;
  const Rows rows = source;
  const int stride = round_up(rows.width, kRowAlign);
  for (int j = 0; j < count; j += kLanes, out += kLanes * stride) {
    for (int i = 0; i < kLanes; ++i) {
      prefetch_row(rows.stored, tokens[std::min(j + i + kAhead, count - 1)], rows.width);
      read_row(rows, tokens[j + i], out + i * stride);
    }
    store(sizes + j, row_sizes(stride, [&](int i, int c) { return load(out + i * stride + c); }));
  }
}

inline Floats feature_products(const float* a, const float* b) {
  Floats sum{};
  for (int c = 0; c < kSampleRows; c += kLanes) sum += load(a + c) * load(b + c);
  return sum;
}

// A few steps of power iteration on a part of the tokens, from the one farthest from their mean.
inline void principal_direction(const float* features, const int32_t* tokens, int count,
                                float* direction) {
  constexpr int kMost = 64, kSteps = 3;
  alignas(64) float rows[kMost][kSampleRows], along[kMost], mean[kSampleRows] = {};
  const int taken = std::min(kMost, count) / kLanes * kLanes, step = count / taken;
  for (int i = 0; i < taken; ++i) {
    std::memcpy(rows[i], features + int64_t{tokens[i * step]} * kSampleRows, sizeof rows[i]);
    along[i] = 1.0f / taken;
  }
  add_rows(along, taken, rows[0], kSampleRows, mean);
  for (int i = 0; i < taken; ++i) {
    for (int c = 0; c < kSampleRows; c += kLanes)
      store(rows[i] + c, load(rows[i] + c) - load(mean + c));
  }
  for (int j = 0; j < taken; j += kLanes)
    store(along + j, sums_of([&](int i) { return feature_products(rows[j + i], rows[j + i]); }));
  const float* const farthest = std::max_element(along, along + taken);
  const float shrink = 1 / (*farthest + 1e-30f);  // Keeps the steps from overflowing.
  std::memcpy(direction, rows[farthest - along], sizeof mean);
  for (int s = 0; s < kSteps; ++s) {
    for (int j = 0; j < taken; j += kLanes) {
      store(along + j,
            shrink * sums_of([&](int i) { return feature_products(rows[j + i], direction); }));
    }
    std::fill_n(direction, kSampleRows, 0.0f);
    add_rows(along, taken, rows[0], kSampleRows, direction);
  }
}

inline void project_tokens(const float* features, const int32_t* tokens, int count, float* out) {
  alignas(64) float direction[kSampleRows];
  principal_direction(features, tokens, count, direction);
  for (int j = 0; j < count; j += kLanes) {
    store(out + j, sums_of([&](int i) {
            return feature_products(features + int64_t{tokens[j + i]} * kSampleRows, direction);
          }));
  }
}

inline void distances(const float* rows, int count, int stride, const float* centre,
                      const float* gain, float* out) {
  for (int j = 0; j < count; j += kLanes) {
    Floats squares[kLanes] = {};
    for (int c = 0; c < stride; c += kLanes) {
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) {
        const Floats x = (load(rows + (j + i) * stride + c) - load(centre + c)) * load(gain + c);
        squares[i] += x * x;
      }
    }
    store(out + j, sqrt(sums_of([&](int i) { return squares[i]; })));
  }
}

inline ScoreSpread spread_in_group(const float* scores, const int32_t* tokens, float* key_means) {
  const auto at = [&](int j, int lane) {
    return load(scores + int64_t{tokens[j]} * kSampleRows + lane);
  };
  Floats variances{}, lifts{}, by_key[kGroup] = {};
  for (int lane = 0; lane < kSampleRows; lane += kLanes) {
    Floats mean{}, top = splat(kLowest), variance{};
    for (int j = 0; j < kGroup; ++j) mean += at(j, lane) * (1.0f / kGroup);
    for (int j = 0; j < kGroup; ++j) {
      const Floats x = at(j, lane) - mean;
      variance += x * x * (1.0f / kGroup);
      top = max(top, x);
      by_key[j] += x;
    }
    variances += variance;
    // The mean of 2^x is 2^(variance * ln 2 / 2) for Gaussian x, and never above its top.
    lifts += min(variance * (kLn2 / 2), top);
  }
  for (int j = 0; j < kGroup; j += kLanes)
    store(key_means + j, sums_of([&](int i) { return by_key[j + i]; }) * (1.0f / kSampleRows));
  return {sum_of_lanes(variances) / kSampleRows, sum_of_lanes(lifts) / kSampleRows};
}

inline void mask_by_rank(const int32_t* ranks, const int32_t* limits, TileMask& mask) {
  for (int lane = 0; lane < kStrip; lane += kLanes) {
    const Ints own = load(limits + lane);
    for (int half = 0; half < 2; ++half) {
      Words bits{};
      for (int j = 31; j >= 0; --j) bits = bits + bits - Words(ranks[32 * half + j] < own);
      store(mask.visible[half] + lane, Ints(bits));
    }
  }
}

// Close enough, and never above it.
inline Floats log2_from_below(Floats x) { return to_floats(as_ints(x)) * 0x1p-23f - 127.0f; }

inline void rate_groups(const GroupScores& groups, float* levels, float* ratings, float* bounds) {
  const auto score = [&](int g, int v) {
    return load(groups.tiles[g / unsigned{kTile}].values + g % unsigned{kTile} * kStrip +
                v * kLanes);
  };
  Floats level[kStripVectors], reach[kStripVectors];
  for (int v = 0; v < kStripVectors; ++v) {
    // A group weighs at least kGroup times its mean key, so the true level is no lower than this.
    const Floats before = load(levels + v * kLanes);
    Floats top = before, mass{};
    for (int g = 0; g < groups.count; g += kTile)
      top = max(top, load(groups.tiles[g / kTile].top + v * kLanes));
    for (int g = 0; g < groups.count; ++g) mass += exp2<2>(score(g, v) - top);
    level[v] = top + log2_from_below(mass * float{kGroup} + exp2<2>(before - top));
    reach[v] = load(groups.reach + v * kLanes);
    store(levels + v * kLanes, level[v]);
  }
  for (int first = 0; first < groups.count; first += kLanes) {
    Floats shares[kLanes], furthest[kLanes];
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) {
      const int g = std::min(first + i, groups.count - 1);
      const Floats left = score(g, 0) - level[0], right = score(g, 1) - level[1];
      shares[i] = max(left, right);
      furthest[i] = max(left + reach[0] * groups.radii[g], right + reach[1] * groups.radii[g]);
    }
    store(ratings + first,
          maxima_of([&](int i) { return shares[i]; }) + load(groups.stakes + first));
    store(bounds + first,
          maxima_of([&](int i) { return furthest[i]; }) + load(groups.tilts + first));
  }
}

inline unsigned find_strong_groups(const Scores& scores, const float* levels, float share) {
  unsigned strong = 0;
  for (int lane = 0; lane < kStrip; lane += kLanes) {
    const Floats limit = load(levels + lane) + share;
    if (!any(~(load(scores.top + lane) <= limit))) continue;
    for (int j = 0; j < scores.keys; j += kGroup) {
      const Floats top = highest(scores.values + j * kStrip + lane, kGroup);
      strong |= any(~(top <= limit)) << (scores.first + j) / kGroup;
    }
  }
  return strong;
}

inline void reweigh(const float* terms, Scores& scores) {
  for (int lane = 0; lane < kStrip; lane += kLanes) {
    update(scores.values + lane, scores.keys,
           [&](int j, Floats score) { return score + terms[j]; });
    const Floats top = highest(scores.values + lane, scores.keys);
    store(scores.top + lane, top);
    store(scores.level + lane, top * kLn2);
  }
}

constexpr SparseKernel kSparseKernel{
    gather,       score_sample,       survey_sample, weigh_sample,    add_rows,
    total_groups, project_tokens,     distances,     spread_in_group, mask_by_rank,
    rate_groups,  find_strong_groups, reweigh,
};

}  // namespace
}  // namespace attn8
