#include "tolerance/sample.h"

#include <cfloat>
#include <cmath>
#include <numeric>

#include "core/float_mode.h"

namespace attn8 {
namespace {

constexpr int64_t kKeysPerJob = 512;
constexpr int kRowsPerJob = 8;
constexpr double kCaution = 1.5;  // Standard errors.

}  // namespace

void Misses::add_row(double error, double output) {
  ++rows_;
  errors_ += error;
  squared_errors_ += error * error;
  outputs_ += output;
}

Misses& Misses::operator+=(const Misses& other) {
  rows_ += other.rows_;
  errors_ += other.errors_;
  squared_errors_ += other.squared_errors_;
  outputs_ += other.outputs_;
  return *this;
}

double Misses::relative() const { return errors_ == 0 ? 0 : std::sqrt(errors_ / outputs_); }

double Misses::cautious() const {
  const double deviations = std::max(0.0, squared_errors_ - errors_ * errors_ / rows_);
  return errors_ == 0 ? 0 : std::sqrt((errors_ + kCaution * std::sqrt(deviations)) / outputs_);
}

void to_columns(std::span<const float* const> rows, int stride, float factor,
                std::vector<float>& columns) {
  columns.resize(stride * kSampleRows);
  for (int r = 0; r < kSampleRows; ++r) {
    for (int c = 0; c < stride; ++c) columns[c * kSampleRows + r] = rows[r][c] * factor;
  }
}

void Sample::weigh(const Arranged& head, int64_t member, std::span<const int64_t> slots,
                   Buffer<float>& weights, const Team& team) {
  const float* rows[kSampleRows];
  for (int r = 0; r < kSampleRows; ++r) {
    rows[r] = head.query(member, slots[r]);
    tokens_[r] = head.token(member, slots[r]);
    limits_[r] = head.limit(member, slots[r]);
  }
  const int stride = head.keys().stride();
  std::vector<float> columns;
  to_columns(rows, stride, static_cast<float>(head.source().scale * kLog2E), columns);
  scores_.resize(head.key_slots() * kSampleRows);
  weights.resize(head.mean_slot() * kSampleRows);
  outputs_.resize(kSampleRows, head.source().value_width());

  const auto view = [&](Range keys) {
    return SampleScores{scores() + keys.begin * kSampleRows, head.ranks() + keys.begin, limits_,
                        static_cast<int>(keys.size())};
  };
  std::vector<std::array<float, 2 * kSampleRows>> surveys(ceil_div(head.key_slots(), kKeysPerJob));
  in_pieces(team, head.key_slots(), kKeysPerJob, [&](Range keys) {
    head.kernel().score_sample(columns.data(), head.keys()[keys.begin], stride, keys.size(),
                               scores_.data() + keys.begin * kSampleRows);
    float* const survey = surveys[keys.begin / kKeysPerJob].data();
    head.kernel().survey_sample(view(keys), survey, survey + kSampleRows);
  });
  for (int r = 0; r < kSampleRows; ++r) {
    tops_[r] = -FLT_MAX;
    totals_[r] = 0;
    for (const auto& survey : surveys) {
      tops_[r] = std::max(tops_[r], survey[r]);
      totals_[r] += survey[kSampleRows + r];
    }
  }
  in_pieces(team, head.mean_slot(), kKeysPerJob, [&](Range keys) {
    const FloatMode mode(Subnormals::kFlush);
    head.kernel().weigh_sample(view(keys), tops_, weights.data() + keys.begin, head.mean_slot());
  });
}

void Sample::attend(const Arranged& head, const Buffer<float>& weights, const Team& team) {
  const int stride = head.values().stride();
  const int64_t groups = head.mean_slot() / kGroup;
  in_pieces(team, kSampleRows, kRowsPerJob, [&](Range rows) {
    const FloatMode mode(Subnormals::kFlush);
    const auto weights_of = [&](int64_t r) { return weights.data() + r * head.mean_slot(); };
    std::fill(outputs_[rows.begin], outputs_[rows.end], 0.0f);
    const int32_t highest = *std::max_element(limits_ + rows.begin, limits_ + rows.end);
    for (int64_t key = 0, end = head.reach(0, highest).end * kTile; key < end; key += kTile) {
      for (int64_t r = rows.begin; r < rows.end; ++r)
        head.kernel().add_rows(weights_of(r) + key, kTile, head.values()[key], stride, outputs_[r]);
    }
    std::vector<float> sums(groups + kRowAlign), tops(groups + kRowAlign);
    for (int64_t r = rows.begin; r < rows.end; ++r) {
      head.kernel().total_groups(weights_of(r), groups, sums.data(), tops.data());
      set_output(r, outputs_[r], std::accumulate(sums.begin(), sums.begin() + groups, 0.0));
    }
  });
}

void Sample::set_output(int row, const float* sums, float mass) {
  masses_[row] = mass;
  const float share = mass == 0 ? 0 : 1 / mass;
  for (int c = 0; c < outputs_.stride(); ++c) outputs_[row][c] = sums[c] * share;
}

Misses Sample::compare(const Arranged& head, const Matrix& results, bool by_token) const {
  const Rows rows{.stored = results, .width = head.source().value_width()};
  Misses misses;
  for (int r = 0; r < kSampleRows; ++r) {
    alignas(64) float got[kMaxWidth];
    head.source().kernel->sample_row(rows, by_token ? tokens_[r] : r, got);
    double error = 0, output = 0;
    for (int c = 0; c < rows.width; ++c) {
      const double want = outputs_[r][c];
      error += (got[c] - want) * (got[c] - want);
      output += want * want;
    }
    misses.add_row(error, output);
  }
  return misses;
}

}  // namespace attn8
