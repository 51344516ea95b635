// The flash attention loop.
#pragma once

#include "core/head.h"

namespace attn8 {

// The running softmax of one strip. The tile's mask is the one in the scratch.
class StripAttention {
 public:
  StripAttention(const Head&, int64_t index, int slot, Scratch&);

  Range tiles() const { return tiles_; }

  // Visits either the faint tiles of the range or the others.
  void visit(Range, bool faint);
  // Masks often hide keys with the lowest finite float. Those count only in a row with nothing
  // else.
  void visit_faint_tiles_if_they_count();

  // Adds the groups from the first with a visible key to the last.
  void add_tile(int64_t tile, KeyBits visible);
  // Its two steps. The scores may be as noisy as the recipe or the caller allows.
  void score(int64_t tile, KeyBits visible, const float* log2_size, Scores&, float noise = 0);
  void add_scores(int64_t tile, Scores&);

  // In the units of the scores, which lack the row's query term.
  float log2_mass(int row) const;
  float query_term(int row) const { return head_.query_terms(strip_)[row]; }

  void write(const Outputs&) const;
  void write(const Matrix& out, const Matrix& lse) const;

 private:
  double log_sum_of_keys(int row, float mass) const;

  const Head& head_;
  const Problem& problem_;
  const Kernel& kernel_;
  const Strip strip_;
  const Visibility visibility_;
  const Range tiles_;
  Scratch& scratch_;
  RunningRows& rows_;
  bool any_faint_ = false;
};

// Computes and writes the output of up to kMostStripsPerJob strips. A strip's result does not
// depend on the strips that it shares a call with.
void attend(const Head&, Range strips, const Outputs&, Scratch&);

}  // namespace attn8
