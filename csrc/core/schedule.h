// Divides a call among threads. The division never changes a bit of the result.
#pragma once

#include "core/head.h"
#include "core/team.h"

namespace attn8 {

// Packs and attends a few heads at a time, so that memory does not grow with their number.
void run(const Problem&, const Outputs&, Threads);

// The same in two steps. The heads refer to the problem, but not to its Q, K or V.
std::vector<Head> pack(const Problem&, Threads);
void run(const Problem&, const std::vector<Head>&, const Outputs&, Threads);

void pack(const Problem&, HeadId, Head&, Team&);

}  // namespace attn8
