// Rotates one row of a linear layer's tokens or weights, up to the rotation's scale.
#pragma once

#include "core/rotation.h"
#include "kernels/pack_tokens.h"

namespace attn8 {
namespace {

constexpr int kSliceVectors = kSlice / kLanes;

// All the vectors take each stage together, since one alone is a chain of dependent steps.
template <int kDistance = 1>
[[gnu::always_inline]] inline void lane_butterflies(Floats (&x)[kSliceVectors]) {
  if constexpr (kDistance < kLanes) {
    Floats signs;
    for (int i = 0; i < kLanes; ++i) signs[i] = i & kDistance ? -1 : 1;
#pragma GCC unroll 16
    for (Floats& own : x) own = own * signs + shuffle<Neighbour<kDistance>>(own, own);
    lane_butterflies<2 * kDistance>(x);
  }
}

// One pass over the row, for an even and an odd factor. The slices that it mixes lie `distance`
// floats apart.
template <int kEven, int kOdd>
[[gnu::noinline]] void mix_slices(float* row, int width, int64_t distance) {
  constexpr int kRadix = kEven * kOdd;
  for (float* block = row; block < row + width; block += kRadix * distance) {
    for (float* at = block; at < block + distance; at += kLanes) {
      Floats x[kRadix];
#pragma GCC unroll 40
      for (int i = 0; i < kRadix; ++i) x[i] = load(at + i * distance);
#pragma GCC unroll 5
      for (int i = 0; i < kRadix; i += kEven) butterflies<kEven>(x + i);
#pragma GCC unroll 8
      for (int even = 0; even < kEven; ++even) {
        Floats sum = x[even];
#pragma GCC unroll 5
        for (int i = even + kEven; i < kRadix; i += kEven) sum += x[i];
#pragma GCC unroll 5
        for (int i = even; i < kRadix; i += kEven) {
          store(at + i * distance, kOdd == 1 ? x[i] : x[i] - sum * (2.0f / kOdd));
        }
      }
    }
  }
}

template <int kEven>
void mix_slices(float* row, int width, int64_t distance, int odd) {
  if (odd == 3) return mix_slices<kEven, 3>(row, width, distance);
  if (odd == 5) return mix_slices<kEven, 5>(row, width, distance);
  if (kEven > 1) mix_slices<kEven, 1>(row, width, distance);
}

// Outputs i and prime - i are the sum and the difference of the same two sums, which halves the
// products.
inline void mix_slices_densely(float* row, int width, int64_t distance, int prime) {
  constexpr int kAtOnce = 4;
  const float* const wave = hartley_wave(prime);
  const int half = prime / 2;
  Floats sums[kLargestMixedPrime / 2 + 1][kAtOnce], differences[std::size(sums)][kAtOnce];
  float cosines[kLargestMixedPrime], sines[kLargestMixedPrime];
  for (int i = 0; i < prime; ++i) {
    cosines[i] = (wave[i] + wave[i ? prime - i : 0]) / 2, sines[i] = wave[i] - cosines[i];
  }
  for (float* block = row; block < row + width; block += prime * distance) {
    for (float* at = block; at < block + distance; at += kAtOnce * kLanes) {
      for (int j = 0; j <= half; ++j) {
#pragma GCC unroll 4
        for (int v = 0; v < kAtOnce; ++v) {
          const Floats a = load(at + j * distance + v * kLanes);
          const Floats b = j ? load(at + (prime - j) * distance + v * kLanes) : Floats{};
          sums[j][v] = a + b, differences[j][v] = a - b;
        }
      }
      for (int i = 0; i <= half; ++i) {
        Floats even[kAtOnce] = {}, odd[kAtOnce] = {};
        for (int j = 0, phase = 0; j <= half; ++j, phase += phase + i < prime ? i : i - prime) {
#pragma GCC unroll 4
          for (int v = 0; v < kAtOnce; ++v) {
            even[v] += sums[j][v] * cosines[phase], odd[v] += differences[j][v] * sines[phase];
          }
        }
#pragma GCC unroll 4
        for (int v = 0; v < kAtOnce; ++v) {
          store(at + i * distance + v * kLanes, even[v] + odd[v]);
          if (i) store(at + (prime - i) * distance + v * kLanes, even[v] - odd[v]);
        }
      }
    }
  }
}

// Of the channels get(c), which may be those in `row`.
template <class Get>
[[gnu::always_inline]] inline void rotate(const Rotation& rotation, int width, float* row,
                                          Get get) {
  for (int64_t first = 0; first < width; first += kSlice) {
    Floats x[kSliceVectors];
#pragma GCC unroll 16
    for (int v = 0; v < kSliceVectors; ++v) x[v] = get(first + v * kLanes);
    lane_butterflies(x);
    butterflies<kSliceVectors>(x);
#pragma GCC unroll 16
    for (int v = 0; v < kSliceVectors; ++v) store(row + first + v * kLanes, x[v]);
  }
  int twos = rotation.twos;
  int64_t distance = kSlice;
  for (; twos > 8; twos /= 8, distance *= 8) mix_slices<8, 1>(row, width, distance);
  const uint8_t* prime = rotation.primes;
  const int odd = *prime && *prime <= kLargestReflectedPrime ? *prime++ : 1;
  if (twos == 8) mix_slices<8>(row, width, distance, odd);
  if (twos == 4) mix_slices<4>(row, width, distance, odd);
  if (twos == 2) mix_slices<2>(row, width, distance, odd);
  if (twos == 1) mix_slices<1>(row, width, distance, odd);
  for (distance *= twos * odd; *prime; distance *= *prime++) {
    if (*prime <= kLargestReflectedPrime) mix_slices<1>(row, width, distance, *prime);
    if (*prime > kLargestReflectedPrime) mix_slices_densely(row, width, distance, *prime);
  }
}

}  // namespace
}  // namespace attn8
