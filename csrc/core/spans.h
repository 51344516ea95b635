// The tokens of each item that a stage computes, laid end to end as its rows.
#pragma once

#include "core/problem.h"

namespace attn8 {

struct Span {
  int64_t first, count;
  int64_t row = 0;  // That of its first token.
};

class Spans {
 public:
  // All of them.
  Spans(int64_t batch, int64_t tokens);
  // Less those at either end that no query sees. The tokens are the last keys of the mask.
  Spans(const Kernel&, int64_t batch, int64_t tokens, const Array& mask);

  const Span& operator[](int64_t item) const { return spans_[item]; }
  int64_t rows() const { return spans_.back().row; }
  // The item that has this row, or the batch's size for the end.
  int64_t item_at(int64_t row) const;

 private:
  void number_rows();

  std::vector<Span> spans_;  // With an empty one at the end.
};

}  // namespace attn8
