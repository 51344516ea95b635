#include "tolerance/estimate.h"

#include <cfloat>
#include <numbers>
#include <numeric>

#include "core/direct.h"

namespace attn8 {
namespace {

constexpr int64_t kFirstDraws = 16, kRowsPerSurvey = 512;
// Past one row in this many, drawing costs more than the widening that it might spare.
constexpr int64_t kRowsForEachDraw = 32;
// This many draws are always worth their cost.
constexpr int64_t kCheapDraws = 64;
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
  // Of a tile of tokens. Returns their largest magnitude.
  const auto read = [&](auto index_of, float* rows) {
    int32_t tokens[kTile];
    float sizes[kTile];
    for (int i = 0; i < kTile; ++i) tokens[i] = tokens_[index_of(i)];
    kernel.gather(out_, tokens, kTile, rows, sizes);
    return std::ranges::max(sizes);
  };
  alignas(64) float mean[kMaxWidth] = {}, zeros[kMaxWidth] = {}, shares[kTile];
  float* const some = team_.scratch().work.data();
  const float usual = read([&](int i) { return spread_index(i, kTile, count); }, some);
  std::ranges::fill(shares, 1.0f / kTile);
  kernel.add_rows(shares, kTile, some, stride, mean);

  std::vector<double> squares(count), totals(ceil_div(count, kRowsPerSurvey));
  in_pieces(team_, count, kRowsPerSurvey, [&](Range piece) {
    float* const rows = team_.scratch().work.data();
    alignas(64) float gains[kMaxWidth], norms[kTile], distances[kTile];
    double total = 0;
    for (int64_t first = piece.begin; first < piece.end; first += kTile) {
      // The kernel fetches ahead only within a tile.
      for (int64_t i = first + kTile; i < std::min(count, first + kTile + kGroup); ++i) {
        for (int c = 0; c < out_.width; c += 16) __builtin_prefetch(out_.stored.at(tokens_[i], c));
      }
      const float largest = read([&](int i) { return std::min(first + i, count - 1); }, rows);
      // The squares may be out of a float's range.
      const float unit = std::max({FLT_MIN, usual, largest});
      std::fill_n(gains, stride, 1 / unit);
      kernel.distances(rows, kTile, stride, zeros, gains, norms);
      kernel.distances(rows, kTile, stride, mean, gains, distances);
      for (int i = 0; i < std::min<int64_t>(kTile, count - first); ++i) {
        total += std::pow(double{norms[i]} * unit, 2);
        squares[first + i] = std::pow(double{distances[i]} * unit, 2);
      }
    }
    totals[piece.begin / kRowsPerSurvey] = total;
  });
  squared_output_ = std::accumulate(totals.begin(), totals.end(), 0.0);
  return squares;
}

bool ErrorEstimate::takes_every_row() const { return std::ssize(tokens_) <= kCheapDraws; }

bool ErrorEstimate::draw_more() {
  const int64_t count = tokens_.size(), before = drawn_.size();
  const int64_t after = takes_every_row() ? count : std::max(kFirstDraws, 2 * before);
  if (after == before || after > std::max(kCheapDraws, count / kRowsForEachDraw)) return false;
  std::vector<int32_t> tokens;
  for (int64_t i = before; i < after; ++i) {
    // However many there are, multiples of the golden ratio lie evenly.
    const double place = std::fmod((i + 1) * std::numbers::phi, 1.0);
    const int64_t index = std::ranges::upper_bound(cumulative_, place) - cumulative_.begin();
    drawn_.push_back(takes_every_row() ? i : std::min(index, count - 1));
    tokens.push_back(tokens_[drawn_.back()]);
  }
  exact_.resize(after * out_.width);
  const Matrix rows{reinterpret_cast<char*>(exact_.data()), Dtype::kFloat32, 4 * out_.width, 4};
  attend_tokens(problem_, sequence_, query_head_, tokens, rows.from(before), team_);
  misses_ = compare();
  return true;
}

Misses ErrorEstimate::compare() const {
  Misses misses;
  for (size_t i = 0; i < drawn_.size(); ++i) {
    alignas(64) float got[kMaxWidth];
    problem_.kernel->sample_row(out_, tokens_[drawn_[i]], got);
    const float* const want = &exact_[i * out_.width];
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
