// Attention for so few queries that packing the keys would cost more than reading them.
#pragma once

#include <span>

#include "core/team.h"

namespace attn8 {

// The keys are split at fixed places and merged in order, so the thread count changes no bit.
// The output must be float32.
// Returns the most RMS noise that a page's codes put on the scores of a group of queries.
float run_direct(const Problem&, const Outputs&, Threads);

// The same for some tokens of one query head. Row i of `out` receives the i-th of them.
void attend_tokens(const Problem&, const Sequence&, int64_t query_head,
                   std::span<const int32_t> tokens, const Matrix& out, const Team&);

}  // namespace attn8
