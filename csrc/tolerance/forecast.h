// Predicts, on rows that are computed exactly, what each threshold would cost and get wrong.
#pragma once

#include "tolerance/selection.h"

namespace attn8 {

// Thresholds are numbered from the one that pools most. Number kThresholds pools nothing.
constexpr int kThresholds = 32;

// Of computing a group: what screening it costs, and what rating and pooling every group adds.
constexpr double kScreeningCost = 0.4, kPoolingCost = 0.1;

// With fewer queries or keys, sorting and forecasting cost more than pooling saves.
constexpr int64_t kFewestTokensToPool = 1024;

inline float threshold_at(int index) { return -3 - 0.5f * index; }

// Whether pooling could repay its work at this size.
bool may_repay(const Prefixes&);
// Whether it is likely to repay what is still ahead, once the keys' ranks are sorted.
bool may_repay(const Arranged&, const Sample& probe);

class Forecast {
 public:
  void make(const QueryHead&, float most_for_a_key, Buffer<float>& weights, const Team&);

  // The threshold that is fastest within this relative error.
  int choose(double error) const;
  const Sample& sample() const { return sample_; }

 private:
  struct Row {
    double output;  // Squared, as are the errors.
    std::array<float, kThresholds> errors;
    std::array<int32_t, kThresholds> computed, screened;  // Groups.
    int32_t visible;
  };

  friend class RowForecast;

  Sample sample_;
  std::array<Row, kSampleRows> rows_;
};

}  // namespace attn8
