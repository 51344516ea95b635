// The fastest attention whose error on each head, measured on a sample of rows, is within a bound.
#pragma once

#include <optional>

#include "core/team.h"

namespace attn8 {

struct Tolerance {
  double error;
  std::vector<Recipe> recipes;  // To try, coarsest first.
  // If given, [batch, head, rows, columns] of bytes: 1 where the sorted scores were computed.
  Array picture;
};

struct HeadOutcome {
  double error = 0;    // Above the tolerance if even the last recipe missed it.
  double density = 1;  // The share of its visible scores that were computed.
  int recipe = 0;
};

// One for each query head of each batch item. Nothing if the call has sinks, LSE or packed
// sequences, or if the output is not finite.
std::optional<std::vector<HeadOutcome>> run_within(const Problem&, const Outputs&, const Tolerance&,
                                                   Threads);

}  // namespace attn8
