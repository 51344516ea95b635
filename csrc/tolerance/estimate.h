// Estimates the error of one query head's finished output, from a few rows that are computed
// exactly.
//
// A few rows often carry most of the error, and their outputs tend to lie far from the others. So
// rows are drawn by that distance, and each counts by the inverse of its chance.
#pragma once

#include <cmath>

#include "tolerance/sample.h"

namespace attn8 {

class ErrorEstimate {
 public:
  // Of these rows of the output.
  ErrorEstimate(const Problem&, const Sequence&, int64_t query_head, const Matrix& out,
                std::vector<int32_t> tokens, const Team&);

  bool is_finite() const { return std::isfinite(squared_output_); }
  double chance(int64_t index) const { return chances_[index]; }

  // Doubles the sample, unless it is as large as is worthwhile.
  bool draw_more();
  // Call it once some of the output has been computed again.
  void update();

  double relative() const;
  // What the relative error is unlikely to exceed.
  double upper() const;
  bool is_within(double error) const { return upper() <= error; }

 private:
  std::vector<double> survey();
  bool takes_every_row() const;
  Misses compare() const;

  const Problem& problem_;
  const Sequence& sequence_;
  const int64_t query_head_;
  const Rows out_;
  const std::vector<int32_t> tokens_;
  const Team& team_;

  double squared_output_ = 0;
  std::vector<double> chances_, cumulative_;
  std::vector<int64_t> drawn_;  // Indices of the tokens.
  std::vector<float> exact_;    // A row for each.
  Misses misses_;
};

}  // namespace attn8
