// The flash attention loop.
#pragma once

#include "core/head.h"

namespace attn8 {

// Computes and writes the output of up to kMostStripsPerJob strips. A strip's result does not
// depend on the strips that it shares a call with.
void attend(const Head&, Range strips, const Outputs&, Scratch&);

}  // namespace attn8
