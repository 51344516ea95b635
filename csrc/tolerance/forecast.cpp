#include "tolerance/forecast.h"

#include <bit>
#include <cmath>
#include <numeric>

#include "core/float_mode.h"

namespace attn8 {
namespace {

constexpr int kRowsPerJob = 4;

float rough_log2(float x) { return std::bit_cast<int32_t>(x) * 0x1p-23f - 127; }

// How many thresholds pool a group with this rating.
int bin_of(float rating) {
  const float count = 1 + (threshold_at(0) - rating) / (threshold_at(0) - threshold_at(1));
  return count >= 1 ? static_cast<int>(std::min<float>(count, kThresholds)) : 0;
}

}  // namespace

// Sums one row's weighted values, both exactly and pooled, in bins by their groups' ratings.
class RowForecast {
 public:
  RowForecast(const QueryHead& head, const Sample& sample, int row, int64_t slot,
              const float* weights, float most_for_a_key, Ratings& rated, Scratch& scratch)
      : head_(head.arranged),
        stride_(head_.values().stride()),
        weights_(weights),
        sums_(2 * (kThresholds + 1) * stride_) {
    const Kernel& kernel = *head_.source().kernel;
    kernel.claim_registers();
    SelectingStrip strip(head, slot / kernel.strip * kernel.strip, 0, scratch);
    strip.rate(rated);
    kernel.release_registers();
    const int64_t whole = strip.reach().whole * kGroupsPerTile;
    const int64_t end = strip.reach().end * kGroupsPerTile;
    std::vector<float> masses(end + kRowAlign), tops(end + kRowAlign);
    kernel.sparse.total_groups(weights, end, masses.data(), tops.data());

    // Only this row's own strong keys are known, so the strip will compute a little more.
    const float level = strip.level(slot % kernel.strip) - sample.top(row);
    for (int64_t g = 0; g < whole; ++g) {
      const float top = rough_log2(tops[g]) - level;
      float& rating = rated.ratings[g];
      if (rated.bounds[g] > most_for_a_key) rating = std::max(rating, top);
      if (top > most_for_a_key || std::isnan(rating)) rating = INFINITY;
    }
    fill_ranges(kernel, std::span(rated.ratings).first(whole));
    bins_.resize(end);
    pooled_weights_.resize(whole);
    for (int64_t g = 0; g < end; ++g) {
      const int bin = bins_[g] = g < whole ? bin_of(rated.ratings[g]) : 0;
      ++groups_[bin];
      exact_masses_[bin] += masses[g];
      if (bin == 0) continue;
      const float score = sample.scores()[(head_.mean_slot() + g) * kSampleRows + row];
      pooled_weights_[g] = std::exp2(score + head.groups.lifts()[g] - sample.top(row));
      pooled_masses_[bin] += pooled_weights_[g];
      doubtful_[bin] += rated.bounds[g] > most_for_a_key;
    }
  }

  void add_tile(int64_t tile) {
    const int64_t end = std::min<int64_t>((tile + 1) * kGroupsPerTile, bins_.size());
    for (int64_t g = tile * kGroupsPerTile, next; g < end; g = next) {
      for (next = g + 1; next < end && bins_[next] == bins_[g];) ++next;
      const auto add_rows = head_.kernel().add_rows;
      add_rows(weights_ + g * kGroup, (next - g) * kGroup, head_.values()[g * kGroup], stride_,
               exact(bins_[g]));
      if (bins_[g] == 0) continue;
      add_rows(&pooled_weights_[g], next - g, head_.values()[head_.mean_slot() + g], stride_,
               pooled(bins_[g]));
    }
  }

  Forecast::Row finish(Sample& sample, int row) {
    alignas(64) float sums[kMaxWidth] = {}, ones[kMaxWidth], errors[kRowAlign];
    std::fill_n(ones, kMaxWidth, 1.0f);
    head_.kernel().add_rows(ones, kThresholds + 1, exact(0), stride_, sums);
    double mass = 0;
    for (double own : exact_masses_) mass += own;
    sample.set_output(row, sums, mass);

    Forecast::Row result{.output = 0,
                         .errors = {},
                         .computed = {},
                         .screened = {},
                         .visible = static_cast<int32_t>(bins_.size())};
    for (int c = 0; c < stride_; ++c) result.output += std::pow(sample.output(row)[c], 2);
    // Each bin in turn changes from exact to pooled, and its row then holds the whole output.
    for (int t = kThresholds - 1, computed = result.visible, screened = 0; t >= 0; --t) {
      float *const own = exact(t + 1), *const in_its_place = pooled(t + 1);
      mass += pooled_masses_[t + 1] - exact_masses_[t + 1];
      const float share = mass > 0 ? 1 / mass : 0;
      for (int c = 0; c < stride_; ++c) own[c] = (sums[c] += in_its_place[c] - own[c]) * share;
      result.computed[t] = computed -= groups_[t + 1];
      result.screened[t] = screened += doubtful_[t + 1];
    }
    for (int t = 0; t < kThresholds; t += kRowAlign) {
      head_.kernel().distances(exact(t + 1), kRowAlign, stride_, sample.output(row), ones, errors);
      for (int i = 0; i < kRowAlign; ++i) result.errors[t + i] = errors[i] * errors[i];
    }
    return result;
  }

 private:
  float* exact(int bin) { return &sums_[bin * stride_]; }
  float* pooled(int bin) { return exact(kThresholds + 1 + bin); }

  const Arranged& head_;
  int stride_;
  const float* weights_;
  std::vector<uint8_t> bins_;
  std::vector<float> sums_, pooled_weights_;
  double exact_masses_[kThresholds + 1] = {}, pooled_masses_[kThresholds + 1] = {};
  int32_t groups_[kThresholds + 1] = {}, doubtful_[kThresholds + 1] = {};
};

bool may_repay(const Prefixes& prefixes) {
  // Of the mean number of keys that a query sees. Under causality the groups are looser, since
  // keys are sorted only within chunks.
  constexpr int64_t kFewestCausalKeys = 2560;
  const std::vector<int32_t>& limits = prefixes.limits;
  const bool is_causal = std::ranges::min(limits) + kTile < std::ranges::max(limits);
  return std::accumulate(limits.begin(), limits.end(), 0.0) >=
         limits.size() * (is_causal ? kFewestCausalKeys : kFewestTokensToPool);
}

bool may_repay(const Arranged& head, const Sample& probe) {
  // Fitted on DINOv2 and SmolLM2: what a token's sorting and forecast cost, in scores; the least
  // share that is usually computed; and the variance in a group at which most need screening.
  constexpr double kScoresPerToken = 150, kLeastDensity = 0.15, kVarianceForScreening = 5;
  constexpr int kGroups = 16;
  double variance = 0, visible = 0, in_part = 0;
  for (int i = 0; i < kGroups; ++i) {
    alignas(64) float unused[kGroup];
    const int64_t group = spread_index(i, kGroups, head.key_count() / kTile * kGroupsPerTile);
    variance += head.kernel()
                    .spread_in_group(probe.scores(), head.ranks() + group * kGroup, unused)
                    .variance /
                kGroups;
  }
  for (int r = 0; r < kSampleRows; ++r) {
    const Reach reach = head.sorted_reach(probe.limit(r), probe.limit(r));
    visible += probe.limit(r);
    in_part += (reach.end - reach.whole) * kTile;
  }
  const double tokens_per_query = 1 + 1.0 * head.key_count() / head.query_count();
  const double screened = std::min(1 - kLeastDensity, variance / kVarianceForScreening);
  return (kSampleRows * kScoresPerToken * tokens_per_query + in_part) / visible + kLeastDensity +
             kPoolingCost + kScreeningCost * screened <
         1;
}

void Forecast::make(const QueryHead& head, float most_for_a_key, Buffer<float>& weights,
                    const Team& team) {
  const Arranged& arranged = head.arranged;
  int64_t slots[kSampleRows];
  for (int r = 0; r < kSampleRows; ++r)
    slots[r] = spread_index(r, kSampleRows, arranged.query_count());
  sample_.weigh(arranged, head.member, slots, weights, team);
  in_pieces(team, kSampleRows, kRowsPerJob, [&](Range rows) {
    const FloatMode mode(Subnormals::kFlush);
    Ratings& rated = Ratings::of_this_thread();
    std::vector<RowForecast> own;
    own.reserve(rows.size());
    for (int64_t r = rows.begin; r < rows.end; ++r) {
      own.emplace_back(head, sample_, r, slots[r], weights.data() + r * arranged.mean_slot(),
                       most_for_a_key, rated, team.scratch());
    }
    for (int64_t tile = 0; tile < arranged.mean_slot() / kTile; ++tile) {
      for (RowForecast& row : own) row.add_tile(tile);
    }
    for (int64_t r = rows.begin; r < rows.end; ++r)
      rows_[r] = own[r - rows.begin].finish(sample_, r);
  });
}

int Forecast::choose(double error) const {
  int chosen = kThresholds;
  for (int t = kThresholds - 1; t >= 0; --t) {
    Misses misses;
    double saved = 0;
    for (const Row& row : rows_) {
      misses.add_row(row.errors[t], row.output);
      saved +=
          (1 - kPoolingCost) * row.visible - row.computed[t] - kScreeningCost * row.screened[t];
    }
    if (!(misses.cautious() <= error)) break;
    if (saved > 0) chosen = t;
  }
  return chosen;
}

}  // namespace attn8
