#include "tolerance/groups.h"

#include <cmath>
#include <numeric>

namespace attn8 {
namespace {

constexpr int64_t kGroupsPerJob = 32;

// Values up to this many times the usual size count as usual.
constexpr float kLoud = 2;
// Of the usual. A group that the probe finds uniform may not be so for other rows.
constexpr float kLowestStake = 1.0f / 8;

template <class Row>
Moments moments_of(const Arranged& head, int stride, Row row) {
  const float* rows[kSampleRows];
  for (int r = 0; r < kSampleRows; ++r) rows[r] = row(r);
  Moments found{std::vector<float>(stride), std::vector<float>(stride)};
  head.source().kernel->moments(rows, kSampleRows, stride, found.mean.data(), found.spread.data());
  return found;
}

// Away from zero: the sample may have missed a channel's peaks.
std::vector<double> floored(const std::vector<float>& spreads) {
  double total = 1e-30;
  for (float spread : spreads) total += spread;
  std::vector<double> sizes;
  for (float spread : spreads)
    sizes.push_back(std::max<double>(spread, total / spreads.size() / 16));
  return sizes;
}

std::vector<float> spread_within_groups(const Arranged& head) {
  constexpr int kKeys = 2 * kSampleRows;
  std::vector<float> spread(head.keys().stride());
  for (int i = 0; i < kKeys; ++i) {
    const int64_t slot = spread_index(i, kKeys, head.groups() * kGroup);
    const float *key = head.keys()[slot], *mean = head.keys()[head.mean_slot() + slot / kGroup];
    for (size_t c = 0; c < spread.size(); ++c) spread[c] += std::abs(key[c] - mean[c]) / kKeys;
  }
  return spread;
}

// Their product is the scale, in units of log2.
struct Gains {
  std::vector<float> query, key;
};

Gains balance(const std::vector<double>& queries, const std::vector<double>& keys, double scale) {
  const double root_scale = std::sqrt(std::abs(scale) * kLog2E);
  Gains gains;
  for (size_t c = 0; c < keys.size(); ++c) {
    gains.query.push_back(static_cast<float>(root_scale * std::sqrt(keys[c] / queries[c])));
    gains.key.push_back(static_cast<float>(root_scale * std::sqrt(queries[c] / keys[c])));
  }
  return gains;
}

float mean_of(std::span<const float> items) {
  return static_cast<float>(std::accumulate(items.begin(), items.end(), 0.0) / items.size());
}

}  // namespace

void Groups::describe(const Arranged& head, int64_t member, const Sample& probe, const Team& team) {
  const int stride = head.keys().stride();
  const Moments queries =
      moments_of(head, stride, [&](int r) { return head.query(member, head.probe_slot() + r); });
  const Gains gains =
      balance(floored(queries.spread), floored(spread_within_groups(head)), head.source().scale);
  reach_.resize(head.probe_slot());
  in_pieces(team, head.probe_slot(), kGroupsPerJob * kGroup, [&](Range slots) {
    head.kernel().distances(head.query(member, slots.begin), slots.size(), stride,
                            queries.mean.data(), gains.query.data(), &reach_[slots.begin]);
  });
  // With no reach below this one, the tilt can allow for which key is how far out.
  const float least_reach = mean_of(reach_);
  for (float& reach : reach_) reach = std::max(reach, least_reach);

  measure_loudness(head);
  for (auto* by_group : {&lifts_, &stakes_, &tilts_, &radii_})
    by_group->assign(head.groups() + kTile, 0);
  const std::vector<float> ones(head.values().stride(), 1);
  in_pieces(team, head.groups(), kGroupsPerJob, [&](Range groups) {
    for (int64_t g = groups.begin; g < groups.end; ++g) {
      alignas(64) float tilts[kGroup], radii[kGroup];
      const auto distances = [&](const FloatRows& rows, const std::vector<float>& gain) {
        head.kernel().distances(rows[g * kGroup], kGroup, rows.stride(), rows[head.mean_slot() + g],
                                gain.data(), radii);
      };
      const ScoreSpread spread =
          head.kernel().spread_in_group(probe.scores(), head.ranks() + g * kGroup, tilts);
      lifts_[g] = std::log2(float{kGroup}) + spread.lift;
      distances(head.keys(), gains.key);
      radii_[g] = std::ranges::max(radii);
      for (int j = 0; j < kGroup; ++j)
        tilts[j] += loudness_[g * kGroup + j] - least_reach * (radii_[g] - radii[j]);
      tilts_[g] = std::ranges::max(tilts);
      distances(head.values(), ones);
      stakes_[g] =
          std::sqrt(spread.variance * std::inner_product(radii, radii + kGroup, radii, 0.0f));
    }
  });
  const float usual = mean_of(std::span(stakes_).first(head.groups())) + 1e-30f;
  for (int64_t g = 0; g < head.groups(); ++g)
    stakes_[g] = lifts_[g] + std::log2(std::max(stakes_[g] / usual, kLowestStake));
}

void Groups::measure_loudness(const Arranged& head) {
  float sizes[kSampleRows];
  for (int r = 0; r < kSampleRows; ++r)
    sizes[r] = head.value_size(spread_index(r, kSampleRows, head.key_count()));
  std::ranges::nth_element(sizes, sizes + kSampleRows / 2);
  const float loud = kLoud * sizes[kSampleRows / 2] + 1e-30f;
  loudness_.resize(head.mean_slot());
  for (int64_t slot = 0; slot < head.mean_slot(); ++slot) {
    const float size = head.value_size(slot);
    loudness_[slot] = size > loud ? std::log2(size) - std::log2(loud) : 0;
  }
}

// Each pooled key is taken to miss by about the median weight times its value's distance from the
// mean, and the misses to be independent. Real groups do worse, so a no is sure.
bool may_pool(const Arranged& head, const Sample& probe, double error) {
  double variance = 0, misses = 0, outputs = 0;
  const auto value = [&](int r) {
    return head.values()[spread_index(r, kSampleRows, head.key_count())];
  };
  for (double spread : moments_of(head, head.values().stride(), value).spread)
    variance += spread * spread * M_PI_2;
  for (int r = 0; r < kSampleRows; ++r) {
    if (probe.limit(r) == 0) continue;
    const double median = std::exp2(probe.mean_score(r) - probe.top(r)) / probe.mass(r);
    misses += probe.limit(r) * median * median * variance / 4;
    for (int c = 0; c < head.values().stride(); ++c) outputs += std::pow(probe.output(r)[c], 2);
  }
  return misses <= error * error * outputs;
}

}  // namespace attn8
