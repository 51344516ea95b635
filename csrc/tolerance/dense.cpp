#include "tolerance/dense.h"

#include <numeric>

#include "core/flash.h"
#include "core/schedule.h"

namespace attn8 {
namespace {

// 8 bits often miss a tolerance under this, so they are tried on a few strips first.
constexpr double kTight = 0.02;
constexpr int64_t kTrialStrips = 8;
// Of the tolerance. Above it, so much would be widened that 16 bits from the start are faster.
constexpr double kMostInTheTrial = 1.1;
// Of the likely error that is left: the least that one round widens.
constexpr double kLeastToWiden = 0.1;

}  // namespace

DenseRun::DenseRun(const Problem& problem, HeadId id, const Outputs& outputs,
                   const Tolerance& tolerance, std::span<Head, 2> heads, Team& team)
    : problem_(problem),
      id_(id),
      outputs_(outputs),
      tolerance_(tolerance),
      heads_(heads),
      team_(team) {}

std::optional<HeadOutcome> DenseRun::attend(int64_t member) {
  std::vector<int64_t> strips(ceil_div(id_.sequence->queries, problem_.kernel->strip));
  std::iota(strips.begin(), strips.end(), 0);
  std::vector<int64_t> waiting = strips;
  const int last_recipe = tolerance_.recipes.size() - 1;
  const Width width = last_recipe == 0            ? kWide
                      : tolerance_.error < kTight ? try_some(member, waiting)
                                                  : kNarrow;
  attend_strips(width, member, std::move(waiting));

  ErrorEstimate estimate = estimate_of(member, strips);
  if (!estimate.is_finite()) return {};
  while (estimate.draw_more() && !estimate.is_within(tolerance_.error)) {
  }
  const bool widens = width == kNarrow && !estimate.is_within(tolerance_.error);
  if (widens) widen(member, std::move(strips), estimate);
  return HeadOutcome{.error = estimate.is_within(tolerance_.error) ? estimate.relative() : INFINITY,
                     .recipe = widens || width == kWide ? last_recipe : 0};
}

// If 8 bits will do, the strips that were tried leave the list.
DenseRun::Width DenseRun::try_some(int64_t member, std::vector<int64_t>& strips) {
  const int64_t count = std::min<int64_t>(kTrialStrips, strips.size());
  std::vector<int64_t> tried;
  for (int64_t i = 0; i < count; ++i) tried.push_back(spread_index(i, count, strips.size()));
  tried.erase(std::ranges::unique(tried).begin(), tried.end());
  attend_strips(kNarrow, member, tried);
  ErrorEstimate estimate = estimate_of(member, tried);
  estimate.draw_more();
  if (!(estimate.relative() <= kMostInTheTrial * tolerance_.error)) return kWide;
  std::erase_if(strips, [&](int64_t x) { return std::ranges::binary_search(tried, x); });
  return kNarrow;
}

// The order comes from the chances alone: strips chosen by the sample would flatter it.
void DenseRun::widen(int64_t member, std::vector<int64_t> strips, ErrorEstimate& estimate) {
  const Visibility visibility(problem_, *id_.sequence, heads_[kNarrow].query_head(member));
  std::vector<double> likely(strips.size()), per_tile(strips.size());
  for (const int64_t strip : strips) {
    const Range queries = queries_of(problem_, *id_.sequence, strip);
    for (int64_t row = queries.begin; row < queries.end; ++row)
      likely[strip] += estimate.chance(row);
    per_tile[strip] = likely[strip] / std::max<int64_t>(1, visibility.tiles(queries).size());
  }
  std::ranges::sort(strips, {}, [&](int64_t strip) { return std::pair{per_tile[strip], strip}; });

  for (double left = 1; !strips.empty() && !estimate.is_within(tolerance_.error);) {
    const double may_stay = std::pow(tolerance_.error / estimate.upper(), 2);
    const double aim = left * std::min(1 - kLeastToWiden, may_stay);
    std::vector<int64_t> chosen;
    do {
      left -= likely[chosen.emplace_back(strips.back())];
      strips.pop_back();
    } while (!strips.empty() && left > aim);
    attend_strips(kWide, member, std::move(chosen));
    estimate.update();
  }
}

const Head& DenseRun::packed(Width width) {
  if (!problems_[width]) {
    Precision& precision = problems_[width].emplace(problem_).precision;
    precision.fewest_outputs = 0;
    precision.usual = width == kNarrow ? tolerance_.recipes.front() : tolerance_.recipes.back();
    if (width == kWide) precision.usual.scores = kScores16;
    pack(*problems_[width], id_, heads_[width], team_);
  }
  return heads_[width];
}

void DenseRun::attend_strips(Width width, int64_t member, std::vector<int64_t> strips) {
  const Head& head = packed(width);
  // Last strips first: under causality they are the longest, and the short ones fill the gaps.
  std::ranges::sort(strips, std::greater());
  std::vector<Range> jobs;
  for (const int64_t strip : strips) {
    const int64_t index = member * head.strips_per_member() + strip;
    if (jobs.empty() || jobs.back().begin != index + 1 || jobs.back().size() == kUsualStripsPerJob)
      jobs.push_back({index + 1, index + 1});
    --jobs.back().begin;
  }
  team_.run(jobs.size(),
            [&](int64_t job) { attn8::attend(head, jobs[job], outputs_, team_.scratch()); });
}

ErrorEstimate DenseRun::estimate_of(int64_t member, std::span<const int64_t> strips) const {
  std::vector<int32_t> tokens;
  for (const int64_t strip : strips) {
    for (Range rows = queries_of(problem_, *id_.sequence, strip); rows.size() > 0;)
      tokens.push_back(rows.begin++);
  }
  const int64_t head = id_.key_head * problem_.group() + member;
  const Matrix out = outputs_.out.matrix(id_.sequence->index, head);
  return {problem_, *id_.sequence, head, out, std::move(tokens), team_};
}

}  // namespace attn8
