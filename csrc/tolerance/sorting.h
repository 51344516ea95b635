// Puts similar tokens side by side.
//
// Keys are similar if the same queries score them alike, so a key's features are its scores with a
// sample of queries, and a query's those with a sample of keys. Ranges are halved at the median of
// their principal direction.
#pragma once

#include "tolerance/sample.h"

namespace attn8 {

// The probes were weighed in the caller's order. Neither moves any row of floats.
void sort_keys(Arranged&, std::span<const Sample> probes, Buffer<float>& features, const Team&);
void sort_queries(Arranged&, Buffer<float>& features, const Team&);

}  // namespace attn8
