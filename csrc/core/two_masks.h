// Attention with a bias for each head and a mask beside it, as a relative position and padding are.
#pragma once

#include "core/problem.h"
#include "core/threads.h"

namespace attn8 {

using Attend = void (*)(const Problem&, const Outputs&, Threads);

// Joins them a few heads at a time, which stay in the cache. The problem's own mask is the bias. A
// boolean second one hides keys as transformers does, with the lowest number.
void attend_with_two_masks(const Problem&, const Array& second, const Outputs&, Attend, Threads);

}  // namespace attn8
