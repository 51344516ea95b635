// The vector half of a head's statistics; core/statistics.cpp chooses the rows.
#pragma once

#include "kernels/read.h"

namespace attn8 {
namespace {

inline float sample_row(const Rows& rows, int64_t token, float* out) {
  read_row(rows, token, out);
  Ints largest{};
  for (int c = 0; c < rows.width; c += kLanes)
    largest = max(largest, magnitude_bits(load(out + c)));
  return largest_magnitude(as_floats(largest));
}

// Nothing is squared, so that no magnitude overflows, and a constant channel has no spread at all.
inline void moments(const float* const* rows, int count, int width, float* mean, float* spread) {
  const float share = 1.0f / count;
  for (int c = 0; c < width; c += kLanes) {
    const Floats first = load(rows[0] + c);
    Floats shift{}, distance{};
    for (int i = 1; i < count; ++i) shift += (load(rows[i] + c) - first) * share;
    const Floats centre = first + shift;
    for (int i = 0; i < count; ++i) distance += abs(load(rows[i] + c) - centre) * share;
    store(mean + c, centre);
    store(spread + c, distance);
  }
}

}  // namespace
}  // namespace attn8
