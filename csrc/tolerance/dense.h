// Dense attention within a tolerance: all in 8 bits, and then the strips that need it in 16.
#pragma once

#include "tolerance/estimate.h"
#include "tolerance/tolerance.h"

namespace attn8 {

// One key head, with the query heads that share it.
class DenseRun {
 public:
  // The heads lend their memory.
  DenseRun(const Problem&, HeadId, const Outputs&, const Tolerance&, std::span<Head, 2>, Team&);

  // Nothing if the output is not finite.
  std::optional<HeadOutcome> attend(int64_t member);

 private:
  enum Width { kNarrow, kWide };

  const Head& packed(Width);
  void attend_strips(Width, int64_t member, std::vector<int64_t> strips);
  ErrorEstimate estimate_of(int64_t member, std::span<const int64_t> strips) const;
  Width try_some(int64_t member, std::vector<int64_t>& strips);
  void widen(int64_t member, std::vector<int64_t> strips, ErrorEstimate&);

  const Problem& problem_;
  const HeadId id_;
  const Outputs& outputs_;
  const Tolerance& tolerance_;
  const std::span<Head, 2> heads_;
  Team& team_;
  std::optional<Problem> problems_[2];  // Of the heads that are packed.
};

}  // namespace attn8
