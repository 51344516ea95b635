// The vector types, and the operations that need no intrinsic. The including header sets kLanes.
#pragma once

#include <cstdint>
#include <cstring>
#include <limits>
#include <utility>

namespace attn8 {
namespace {

using Floats [[gnu::vector_size(4 * kLanes)]] = float;
using Ints [[gnu::vector_size(4 * kLanes)]] = int32_t;
using Words [[gnu::vector_size(4 * kLanes)]] = uint32_t;

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kNaN = std::numeric_limits<float>::quiet_NaN();
constexpr float kLowest = std::numeric_limits<float>::lowest();

inline Floats splat(float x) { return x - Floats{}; }
inline Ints splat(int32_t x) { return x - Ints{}; }

inline Floats as_floats(Ints x) { return Floats(x); }
inline Ints as_ints(Floats x) { return Ints(x); }
inline Floats to_floats(Ints x) { return __builtin_convertvector(x, Floats); }

template <class Vector>
inline Vector load_as(const void* from) {
  Vector x;
  std::memcpy(&x, from, sizeof x);
  return x;
}

inline Floats load(const float* from) { return load_as<Floats>(from); }
inline Ints load(const int32_t* from) { return load_as<Ints>(from); }
inline void store(float* to, Floats x) { std::memcpy(to, &x, sizeof x); }
inline void store(int32_t* to, Ints x) { std::memcpy(to, &x, sizeof x); }

// Where either operand is NaN, these give the second.
inline Floats max(Floats a, Floats b) { return a > b ? a : b; }
inline Floats min(Floats a, Floats b) { return a < b ? a : b; }
inline Ints max(Ints a, Ints b) { return a > b ? a : b; }

// Ordered as integers, magnitudes put infinity above every number and NaN above infinity.
inline Ints magnitude_bits(Floats x) { return as_ints(x) & 0x7fffffff; }
inline Floats abs(Floats x) { return as_floats(magnitude_bits(x)); }

template <class Source, int... kLane>
inline Floats shuffle(Floats a, Floats b, std::integer_sequence<int, kLane...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, Source::of(kLane)...);
#else
  return __builtin_shuffle(a, b, Ints{Source::of(kLane)...});
#endif
}

// Lane i of the result is lane Source::of(i) of a followed by b.
template <class Source>
inline Floats shuffle(Floats a, Floats b) {
  return shuffle<Source>(a, b, std::make_integer_sequence<int, kLanes>{});
}

// A float of few bits, without its sign, infinities or NaNs.
template <int kMantissaBits, int kBias>
inline Floats decode_magnitude(Ints bits) {
  constexpr float kSmallestStep = 1.0f / (1 << (kBias - 1 + kMantissaBits));
  const Floats normal = as_floats((bits << (23 - kMantissaBits)) + ((127 - kBias) << 23));
  return bits < (1 << kMantissaBits) ? to_floats(bits) * kSmallestStep : normal;
}

template <int kSignBit>
inline Floats with_sign(Floats magnitude, Ints bits) {
  return Floats(Words(magnitude) | Words(bits) >> kSignBit << 31);
}

}  // namespace
}  // namespace attn8
