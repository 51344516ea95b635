// Quantizes a tile of V in one pass over the input: read, centre, normalise each token, pack.
#pragma once

#include <array>

#include "kernels/codec.h"
#include "kernels/read.h"

namespace attn8 {
namespace {

// Sizes are relative to the head's usual token. Within this range no weight that counts underflows.
constexpr float kSmallestSize = 0x1p-50f;
constexpr float kLargestSize = 0x1p100f;

// Added to each token's log2 size, so that equal values and equal weights do not all round alike.
constexpr auto kJitter = [] {
  std::array<float, kTile> jitter{};
  for (int j = 0; j < kTile; ++j) jitter[j] = j * 39 % kTile / (8.0f * kTile);
  return jitter;
}();

// For each of kLanes rows, the largest magnitude of term(row, channel).
template <class Term>
[[gnu::always_inline]] inline Floats row_sizes(int width, Term term) {
  Ints partial[kLanes] = {}, largest{};
  for (int c = 0; c < width; c += kLanes) {
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) partial[i] = max(partial[i], magnitude_bits(term(i, c)));
  }
  transpose([&](int i) { return as_floats(partial[i]); },
            [&](int, Floats x) { largest = max(largest, as_ints(x)); });
  return as_floats(largest);
}

// Conditions kLanes tokens in `rows`, records their sizes, and returns the inverse sizes.
inline Floats condition_values(const Tokens& tokens, int offset, float* rows, ValueSizes& sizes) {
  const int width = tokens.rows->width, stride = round_up(width, kRowAlign);
  const float* const centre = tokens.conditioning.centre;
  const float* const gain = tokens.conditioning.gain;
  const TokenRows read = token_rows(tokens, offset, rows);
  const int64_t row_stride = tokens.rows->stored.row_stride;

  const Ints present = lanes_of(tokens.present >> offset);
  Ints centred = present;
  if (tokens.conditioning.too_small > 0) {
    const auto plain = [&](int i, int c) { return read.at(i, c) * load(gain + c); };
    centred &= row_sizes(width, plain) >= tokens.conditioning.too_small;
  }
  alignas(64) float centring[kLanes];
  store(centring, centred ? splat(1.0f) : Floats{});
  const Floats size = row_sizes(width, [&](int i, int c) {
    if (i == 0) prefetch_tokens(read, row_stride, c);
    const Floats x = (read.at(i, c) - centring[i] * load(centre + c)) * load(gain + c);
    store(rows + i * stride + c, x);
    return x;
  });

  // The products read channels in multiples of kKeyAlign.
  for (int i = 0, c = round_up(width, kLanes); c % kKeyAlign && i < kLanes; ++i) {
    store(rows + i * stride + c, Floats{});
  }

  const Ints finite = size <= kLargestSize;
  for (uint64_t bad = lane_bits(~finite); bad; bad &= bad - 1) {
    std::memset(rows + std::countr_zero(bad) * stride, 0, stride * sizeof(float));
  }
  // Any number near the size will do, and a float's bits are near its logarithm.
  const Floats bounded = finite ? max(size, splat(kSmallestSize)) : splat(1.0f);
  const Floats log2_size =
      to_floats(as_ints(bounded) >> 15) * 0x1p-8f - 127.0f + load(kJitter.data() + offset);
  const Floats inverse = exp2<5>(-log2_size);
  store(sizes.log2_size + offset, present ? (finite ? log2_size : splat(kNaN)) : splat(-kInfinity));
  store(sizes.centred_mass + offset, centred ? inverse : Floats{});
  store(sizes.plain_mass + offset, centred ? Floats{} : inverse);
  sizes.any_plain |= any(present & ~centred);
  return inverse;
}

template <class C>
void pack_values(const Tokens& tokens, const CodedValues& out, float* work) {
  constexpr int kTerms = C::kTermsPerWord;
  const int stride = round_up(tokens.rows->width, kRowAlign);
  const int keys = round_up(std::bit_width(tokens.present), kKeyAlign);
  const bool round_to_fp8 = tokens.round_to_fp8;
  alignas(64) float inverse_sizes[kTile];
  *out.sizes = {};
  for (int j = 0; j < keys; j += kLanes) {
    store(inverse_sizes + j, condition_values(tokens, j, work + j * stride, *out.sizes));
  }

  int32_t* const words = out.words;
  for (int c = 0; c < round_up(tokens.rows->width, kKeyAlign); c += kLanes) {
    const auto value = [&](int j) { return load(work + j * stride + c) * inverse_sizes[j]; };
    Ints largest_bits = as_ints(splat(1e-15f));
    AccumulatorNorms<C> norms;
    for (int j = 0; j < keys; j += kTerms) {
#pragma GCC unroll 4
      for (int t = 0; t < kTerms; ++t) {
        largest_bits = max(largest_bits, magnitude_bits(value(j + t)));
        if constexpr (C::kMaxValueNorm > 0) norms.add(t, value(j + t));
      }
    }
    const Floats largest = as_floats(largest_bits);
    Floats top_code = splat(float{C::kMaxValueCode});
    if constexpr (C::kMaxValueNorm > 0) {
      top_code = floor(min(C::kMaxValueNorm * largest / sqrt(norms.largest()), top_code));
    }
    const Floats gain = top_code / largest;
    const Floats to_fp8 = kLargestE4m3 / largest, from_fp8 = top_code / kLargestE4m3;
    store(out.steps + c, 1.0f / gain);
    for (int j = 0; j < keys; j += kTerms) {
      Floats terms[kTerms];
#pragma GCC unroll 4
      for (int t = 0; t < kTerms; ++t) {
        const Floats x = value(j + t);
        terms[t] = C::kFp8Weights && round_to_fp8 ? round_to_e4m3(x * to_fp8) * from_fp8 : x * gain;
      }
      store(words + j / kTerms * stride + c, C::pack_signed(terms));
    }
  }
  C::reorder(words, stride, tokens.rows->width, keys / kTerms);
}

}  // namespace
}  // namespace attn8
