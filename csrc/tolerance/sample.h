// kSampleRows queries of one query head, computed exactly.
#pragma once

#include "tolerance/arranged.h"

namespace attn8 {

// The squared errors and outputs of some rows.
class Misses {
 public:
  void add_row(double error, double output);
  Misses& operator+=(const Misses& other);

  double relative() const;
  // Higher by the sample's standard error, which is large where a few rows carry the error.
  double cautious() const;

 private:
  double rows_ = 0, errors_ = 0, squared_errors_ = 0, outputs_ = 0;
};

// Writes kSampleRows rows as the columns that SparseKernel::score_sample takes, times the factor.
void to_columns(std::span<const float* const> rows, int stride, float factor,
                std::vector<float>& columns);

class Sample {
 public:
  // Leaves the rows' weights in `weights`, [row][key slots before the means].
  void weigh(const Arranged&, int64_t member, std::span<const int64_t> slots,
             Buffer<float>& weights, const Team&);
  // Sets the rows' outputs from those weights.
  void attend(const Arranged&, const Buffer<float>& weights, const Team&);
  // For a caller that has summed a row's weighted values itself.
  void set_output(int row, const float* sums, float mass);

  const float* scores() const { return scores_.data(); }  // [key slot][row]
  int32_t token(int row) const { return tokens_[row]; }
  int32_t limit(int row) const { return limits_[row]; }
  float top(int row) const { return tops_[row]; }
  float mass(int row) const { return masses_[row]; }  // Relative to the top.
  float mean_score(int row) const { return totals_[row] / std::max(1, limits_[row]); }
  const float* output(int row) const { return outputs_[row]; }
  int64_t bytes() const { return scores_.bytes(); }

  // Against results whose rows are numbered by token, or else as the sample's are.
  Misses compare(const Arranged&, const Matrix& results, bool by_token) const;

 private:
  int32_t tokens_[kSampleRows], limits_[kSampleRows];
  float tops_[kSampleRows], totals_[kSampleRows], masses_[kSampleRows];
  Buffer<float> scores_;
  FloatRows outputs_;
};

}  // namespace attn8
