// Quantizes Q and K in one pass over the input: read, transpose, centre, balance, rotate, pack.
//
// It works on kLanes tokens at a time, as columns: one vector per channel. No step then needs a
// sum across lanes, and the codes come out in the layout that the product reads.
#pragma once

#include "kernels/codec.h"
#include "kernels/read.h"

namespace attn8 {
namespace {

template <int kRadix>
[[gnu::always_inline]] inline void butterflies(Floats* x) {
#pragma GCC unroll 4
  for (int distance = 1; distance < kRadix; distance *= 2) {
#pragma GCC unroll 16
    for (int i = 0; i < kRadix; ++i) {
      if (i & distance) continue;
      const Floats a = x[i], b = x[i + distance];
      x[i] = a + b;
      x[i + distance] = a - b;
    }
  }
}

// The last pass of a block also scales it.
template <int kRadix, bool kLast>
[[gnu::always_inline]] inline void hadamard_pass(Floats* columns, int size, int distance) {
  const float norm = 1 / __builtin_sqrtf(size);
  for (int block = 0; block < size; block += kRadix * distance) {
    for (Floats* at = columns + block; at < columns + block + distance; ++at) {
      Floats x[kRadix];
#pragma GCC unroll 8
      for (int i = 0; i < kRadix; ++i) x[i] = at[i * distance];
      butterflies<kRadix>(x);
#pragma GCC unroll 8
      for (int i = 0; i < kRadix; ++i) at[i * distance] = kLast ? x[i] * norm : x[i];
    }
  }
}

// Spreads an outlier channel over a block of up to 64. Orthonormal, so dot products are kept.
template <int kSize = 64>
inline void rotate_columns(Floats* columns, int width) {
  for (; width >= kSize; width -= kSize, columns += kSize) {
    if constexpr (kSize > 8) hadamard_pass<8, false>(columns, kSize, 1);
    hadamard_pass<(kSize > 8 ? kSize / 8 : kSize), true>(columns, kSize, kSize > 8 ? 8 : 1);
  }
  if constexpr (kSize > 2) {
    if (width > 1) rotate_columns<kSize / 2>(columns, width);
  }
}

// Sums term(c) over the channels, in four chains to hide the latency of addition.
template <class Term>
inline Floats sum_channels(int width, Term term) {
  Floats sums[4] = {};
  for (int c = 0; c < width; c += 4) {
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i) sums[i] += term(c + i);
  }
  return (sums[0] + sums[1]) + (sums[2] + sums[3]);
}

inline void round_columns_to_fp8(Floats* columns, int width) {
  Floats largest = splat(1e-30f);
  for (int c = 0; c < width; ++c) largest = max(largest, abs(columns[c]));
  const Floats step = largest / kLargestE4m3, gain = 1.0f / step;
  for (int c = 0; c < width; ++c) columns[c] = round_to_e4m3(columns[c] * gain) * step;
}

// Fills `columns` with the tokens from `offset` on, and returns those left uncentred.
[[gnu::noinline]] inline KeyBits condition_tokens(const Tokens& tokens, int offset,
                                                  const Projections& projections, float* rows,
                                                  Floats* columns) {
  const int width = tokens.rows->width, stride = round_up(width, kRowAlign);
  const float* const centre = tokens.conditioning.centre;
  const float* const gain = tokens.conditioning.gain;
  const TokenRows read = token_rows(tokens, offset, rows);
  const int64_t row_stride = tokens.rows->stored.row_stride;
  alignas(64) float taken[kMaxWidth];
  for (int c = 0; centre && c < width; c += kLanes)
    store(taken + c, load(centre + c) * load(gain + c));
  // While the tokens are rows, a channel's centre and gain need no broadcast.
  Floats squares[2] = {};
  for (int c = 0; c < width; c += kLanes) {
    prefetch_tokens(read, row_stride, c);
    const Floats gains = load(gain + c);
    if (!centre) {
      transpose([&](int i) { return read.at(i, c) * gains; },
                [&](int i, Floats x) { columns[c + i] = x; });
      continue;
    }
    const Floats centres = load(centre + c);
    transpose([&](int i) { return (read.at(i, c) - centres) * gains; },
              [&](int i, Floats x) {
                columns[c + i] = x;
                squares[i % 2] += (x + taken[c + i]) * (x + taken[c + i]);
              });
  }
  const Ints centred = squares[0] + squares[1] >= tokens.conditioning.too_small;
  const Floats centring = centred ? splat(1.0f) : Floats{};
  for (int c = 0; any(~centred) && c < width; c += kLanes) {
    transpose([&](int i) { return read.at(i, c) * load(gain + c); },
              [&](int i, Floats x) { columns[c + i] = centred ? columns[c + i] : x; });
  }

  for (int p = 0; p < projections.count; ++p) {
    const float* const vector = projections.vectors + p * stride;
    const Floats product = sum_channels(width, [&](int c) { return columns[c] * vector[c]; });
    store(projections.out + p * projections.out_stride + offset,
          product + centring * projections.offset);
  }
  rotate_columns(columns, width);
  if (tokens.round_to_fp8) round_columns_to_fp8(columns, width);
  return lane_bits(~centred) << offset & tokens.present;
}

struct TokenSteps {
  Floats step, squared_norm, largest;
};

template <class C>
inline TokenSteps choose_steps(const Floats* columns, int width) {
  constexpr int kTerms = C::kTermsPerWord;
  Ints largest{};
  Floats squared_norm{}, accumulator_norm{};
  for (int first = 0; first < width; first += C::kRunTerms) {
    AccumulatorNorms<C> norms;
    for (int c = first; c < std::min(width, first + C::kRunTerms); c += kTerms) {
#pragma GCC unroll 4
      for (int t = 0; t < kTerms; ++t) {
        largest = max(largest, magnitude_bits(columns[c + t]));
        norms.add(t, columns[c + t]);
      }
    }
    for (int t = 0; t < kTerms; ++t) squared_norm += norms.squares[t];
    accumulator_norm = max(accumulator_norm, norms.largest());
  }
  if constexpr (kTerms == 1) {
    return {splat(1.0f), squared_norm, as_floats(largest)};
  } else {
    // The floor keeps tokens too small to square, which no score can feel, within the norm limit.
    Floats step = max(as_floats(largest), splat(1e-15f)) * (1.0f / C::kMaxTokenCode);
    if constexpr (C::kMaxTokenNorm > 0) step = max(step, sqrt(accumulator_norm) / C::kMaxTokenNorm);
    return {step, squared_norm, as_floats(largest)};
  }
}

// What a run's accumulator starts from, so that the offset of the query codes cancels.
template <class C>
inline Ints offset_correction(const int32_t* key_words, int words) {
  using Bytes [[gnu::vector_size(sizeof(Ints))]] = uint8_t;
  const Ints offsets = Ints(Bytes{} + uint8_t{C::kQueryOffset});
  typename C::Sums sums{};
  for (int w = 0; w < words; ++w) {
    sums = C::dot(sums, offsets, Ints(-Bytes(load(key_words + w * kTile))));
  }
  return Ints(sums);
}

enum class Side { kQueries, kKeys };

template <class C, Side kSide>
Grain pack_tokens(const Tokens& tokens, const Projections& projections, const CodedTokens& out,
                  float* work) {
  constexpr int kTerms = C::kTermsPerWord;
  constexpr int kCapacity = kSide == Side::kQueries ? kStrip : kTile;
  constexpr int kOffset = kSide == Side::kQueries ? C::kQueryOffset : 0;
  const int width = tokens.rows->width, words = ceil_div(width, kTerms);
  Floats* const columns = reinterpret_cast<Floats*>(work + kLanes * round_up(width, kRowAlign));
  Grain grain;
  Floats largest_step{}, largest_norm{};

  // The product reads whole strips, but keys only as far as the last one present.
  const int count =
      kSide == Side::kQueries ? kStrip : round_up(std::bit_width(tokens.present), kKeyAlign);
  for (int offset = 0; offset < count; offset += kLanes) {
    grain.uncentred |= condition_tokens(tokens, offset, projections, work, columns);
    const auto [step, squared_norm, _] = choose_steps<C>(columns, width);
    const Ints finite = squared_norm < kInfinity;
    store(out.steps + offset, finite ? step : splat(kNaN));
    largest_step = max(largest_step, finite ? step : Floats{});
    largest_norm = max(largest_norm, finite ? squared_norm : Floats{});

    const Floats gain = 1.0f / step;
    int32_t* const codes = out.words + offset;
    for (int w = 0; w < words; ++w) {
      Floats terms[kTerms];
#pragma GCC unroll 4
      for (int t = 0; t < kTerms; ++t) terms[t] = columns[w * kTerms + t] * gain + float{kOffset};
      store(codes + w * kCapacity,
            finite & (kOffset ? C::pack_unsigned(terms) : C::pack_signed(terms)));
    }
    if constexpr (kSide == Side::kKeys && C::kQueryOffset != 0) {
      constexpr int kRunWords = C::kRunTerms / kTerms;
      for (int first = 0; first < words; first += kRunWords) {
        store(out.starts + first / kRunWords * kTile + offset,
              offset_correction<C>(codes + first * kTile, std::min(kRunWords, words - first)));
      }
    }
  }
  if constexpr (kSide == Side::kKeys) C::reorder(out.words, kTile, count, words);
  grain.step = largest_magnitude(largest_step);
  grain.squared_norm = largest_magnitude(largest_norm);
  return grain;
}

}  // namespace
}  // namespace attn8
