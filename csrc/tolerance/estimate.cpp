#include "tolerance/estimate.h"

#include <cfloat>
#include <numbers>
#include <numeric>

#include "core/float_mode.h"

namespace attn8 {
namespace {

constexpr int64_t kFirstDraws = 8, kRowsPerJob = 8;
// Past one row in this many, drawing costs more than the widening that it might spare.
constexpr int64_t kRowsForEachDraw = 32, kLeastMostDraws = 64;
// Of the chances. It bounds the weight of a row whose error the distance does not predict.
constexpr double kEvenShare = 0.2;
// A small sample cannot show its own spread. On real heads, the log of the estimate is seldom low
// by more than this over the root of the number of rows.
constexpr double kDoubt = 1.6;

// The squares that were summed are of the output with its error.
double without_noise(double relative) {
  return relative < 1 ? relative / std::sqrt(1 - relative * relative) : INFINITY;
}

}  // namespace

ErrorEstimate::ErrorEstimate(const Problem& problem, const Sequence& sequence, int64_t query_head,
                             const Matrix& out, std::vector<int32_t> tokens, const Team& team)
    : problem_(problem),
      sequence_(sequence),
      query_head_(query_head),
      out_{.stored = out, .width = problem.value_width()},
      tokens_(std::move(tokens)),
      team_(team),
      chances_(survey()),
      cumulative_(chances_.size()) {
  const double total = std::accumulate(chances_.begin(), chances_.end(), 0.0);
  const double even = total > 0 && total < INFINITY && !takes_every_row() ? kEvenShare : 1;
  for (double& x : chances_) x = even / chances_.size() + (even < 1 ? (1 - even) * x / total : 0);
  std::partial_sum(chances_.begin(), chances_.end(), cumulative_.begin());
}

// Sums the squares of the output, and returns each row's squared distance from the mean.
std::vector<double> ErrorEstimate::survey() {
  const SparseKernel& kernel = problem_.kernel->sparse;
  const int stride = round_up(out_.width, kRowAlign);
  const int64_t count = tokens_.size();
  float* const rows = team_.scratch().work.data();
  alignas(64) float mean[kMaxWidth] = {}, zeros[kMaxWidth] = {}, gains[kMaxWidth];
  alignas(64) float sizes[kTile], norms[kTile], distances[kTile];
  int32_t tokens[kTile];
  for (int i = 0; i < kTile; ++i) tokens[i] = tokens_[spread_index(i, kTile, count)];
  kernel.gather(out_, tokens, kTile, rows, sizes);
  const float usual = *std::max_element(sizes, sizes + kTile);
  std::fill_n(sizes, kTile, 1.0f / kTile);
  kernel.add_rows(sizes, kTile, rows, stride, mean);

  std::vector<double> squares(count);
  squared_output_ = 0;
  for (int64_t first = 0; first < count; first += kTile) {
    for (int i = 0; i < kTile; ++i) tokens[i] = tokens_[std::min(first + i, count - 1)];
    kernel.gather(out_, tokens, kTile, rows, sizes);
    // The squares may be out of a float's range.
    const float unit = std::max({FLT_MIN, usual, *std::max_element(sizes, sizes + kTile)});
    std::fill_n(gains, stride, 1 / unit);
    kernel.distances(rows, kTile, stride, zeros, gains, norms);
    kernel.distances(rows, kTile, stride, mean, gains, distances);
    for (int i = 0; i < std::min<int64_t>(kTile, count - first); ++i) {
      squared_output_ += std::pow(double{norms[i]} * unit, 2);
      squares[first + i] = std::pow(double{distances[i]} * unit, 2);
    }
  }
  return squares;
}

bool ErrorEstimate::takes_every_row() const { return std::ssize(tokens_) <= kLeastMostDraws; }

bool ErrorEstimate::draw_more() {
  const int64_t count = tokens_.size(), before = drawn_.size();
  const int64_t after = takes_every_row() ? count : std::max(kFirstDraws, 2 * before);
  if (after == before || after > std::max(kLeastMostDraws, count / kRowsForEachDraw)) return false;
  for (int64_t i = before; i < after; ++i) {
    // However many there are, multiples of the golden ratio lie evenly.
    const double place = std::fmod((i + 1) * std::numbers::phi, 1.0);
    const int64_t index = std::ranges::upper_bound(cumulative_, place) - cumulative_.begin();
    drawn_.push_back(takes_every_row() ? i : std::min(index, count - 1));
  }
  exact_.resize(after * round_up(out_.width, kRowAlign));
  in_pieces(team_, after - before, kRowsPerJob,
            [&](Range rows) { attend_exactly({before + rows.begin, before + rows.end}); });
  misses_ = compare();
  return true;
}

void ErrorEstimate::attend_exactly(Range draws) {
  static_assert(kRowsPerJob <= kMostDirectRows);
  const Kernel& kernel = *problem_.kernel;
  const int count = draws.size(), stride = round_up(out_.width, kRowAlign);
  const auto token = [&](int r) { return tokens_[drawn_[draws.begin + r]]; };
  alignas(64) float queries[kRowsPerJob][kMaxWidth];
  DirectRow rows[kRowsPerJob];
  for (int r = 0; r < count; ++r) {
    kernel.sample_row(rows_of(problem_, problem_.query, sequence_, query_head_), token(r),
                      queries[r]);
    for (int c = 0; c < problem_.width(); ++c) queries[r][c] *= problem_.scale;
    rows[r] = {.query = queries[r], .sums = &exact_[(draws.begin + r) * stride], .level = -FLT_MAX};
  }

  const int64_t key_head = query_head_ / problem_.group();
  const Rows keys = rows_of(problem_, problem_.key, sequence_, key_head);
  const Rows values = rows_of(problem_, problem_.value, sequence_, key_head);
  const Visibility visibility(problem_, sequence_, query_head_);
  float* const work = team_.scratch().work.data();
  for (int64_t tile = 0; tile < ceil_div(sequence_.keys, kTile); ++tile) {
    DirectRow seeing[kRowsPerJob];
    int which[kRowsPerJob], seers = 0;
    KeyBits present = 0;
    for (int r = 0; r < count; ++r) {
      visibility.read_one(token(r), tile, rows[r]);
      present |= rows[r].visible;
      if (rows[r].visible) seeing[seers] = rows[r], which[seers++] = r;
    }
    if (!present) continue;
    const FloatMode mode(Subnormals::kFlush);
    kernel.attend_direct({{&keys, tile * kTile, present, {}, false},
                          {&values, tile * kTile, present, {}, false},
                          {},
                          {},
                          {},
                          problem_.softcap},
                         seeing, seers, work);
    for (int i = 0; i < seers; ++i) rows[which[i]] = seeing[i];
  }
  for (const DirectRow& row : std::span(rows, count)) {
    for (int c = 0; c < stride && row.mass != 0; ++c) row.sums[c] /= row.mass;
  }
}

Misses ErrorEstimate::compare() const {
  Misses misses;
  for (size_t i = 0; i < drawn_.size(); ++i) {
    alignas(64) float got[kMaxWidth];
    problem_.kernel->sample_row(out_, tokens_[drawn_[i]], got);
    const float* const want = &exact_[i * round_up(out_.width, kRowAlign)];
    double error = 0;
    for (int c = 0; c < out_.width; ++c) error += std::pow(double{got[c]} - want[c], 2);
    misses.add_row(error / chances_[drawn_[i]], squared_output_);
  }
  return misses;
}

void ErrorEstimate::update() {
  survey();
  misses_ = compare();
}

double ErrorEstimate::relative() const { return without_noise(misses_.relative()); }

double ErrorEstimate::upper() const {
  if (takes_every_row()) return relative();
  const double doubt = std::exp(kDoubt / std::sqrt(drawn_.size()));
  return without_noise(std::max(misses_.cautious(), doubt * misses_.relative()));
}

}  // namespace attn8
