// Vector primitives for AVX2 with FMA and F16C. simd/plain.h defines what each one means.
#pragma once

#include <immintrin.h>

namespace attn8 {
namespace {
constexpr int kLanes = 8;
constexpr int kVectorRegisters = 16;
}  // namespace
}  // namespace attn8

#include "simd/vector.h"

namespace attn8 {
namespace {

inline Ints load_uint8(const void* from) {
  return Ints(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(load_as<int64_t>(from))));
}

inline Ints load_uint16(const void* from) {
  return Ints(_mm256_cvtepu16_epi32(load_as<__m128i>(from)));
}

inline void store_uint16(void* to, Ints x) {
  const __m128i items =
      _mm_packus_epi32(_mm256_castsi256_si128(__m256i(x)), _mm256_extracti128_si256(__m256i(x), 1));
  std::memcpy(to, &items, sizeof items);
}

inline Floats load_float16(const void* from) { return _mm256_cvtph_ps(load_as<__m128i>(from)); }

inline void store_float16(void* to, Floats x) {
  const __m128i items = _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT);
  std::memcpy(to, &items, sizeof items);
}

inline Ints round_to_ints(Floats x) { return Ints(_mm256_cvtps_epi32(x)); }
inline Floats floor(Floats x) { return _mm256_floor_ps(x); }
inline Floats sqrt(Floats x) { return _mm256_sqrt_ps(x); }
inline uint64_t lane_bits(Ints condition) { return _mm256_movemask_ps(as_floats(condition)); }

inline uint64_t nonzero_bits_of_64(const char* bytes) {
  const auto zeros = [](const char* half) -> uint64_t {
    return uint32_t(_mm256_movemask_epi8(_mm256_cmpeq_epi8(load_as<__m256i>(half), __m256i{})));
  };
  return ~(zeros(bytes) | zeros(bytes + 32) << 32);
}

inline __m256i pack_int16(Ints a, Ints b) { return _mm256_packs_epi32(__m256i(a), __m256i(b)); }

// The pack instructions group bytes by source vector; a word wants one byte from each.
inline Ints group_by_lane(__m256i bytes) {
  const __m128i order = _mm_setr_epi8(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15);
  return Ints(_mm256_shuffle_epi8(bytes, _mm256_broadcastsi128_si256(order)));
}

inline Ints pack_int8(Ints a, Ints b, Ints c, Ints d) {
  return group_by_lane(_mm256_packs_epi16(pack_int16(a, b), pack_int16(c, d)));
}

inline Ints pack_uint8(Ints a, Ints b, Ints c, Ints d) {
  return group_by_lane(_mm256_packus_epi16(pack_int16(a, b), pack_int16(c, d)));
}

template <class Polynomial>
inline Floats exp2_from_fraction(Floats x, Polynomial exp2_of_fraction) {
  x = _mm256_max_ps(splat(-127.0f), x);
  const Floats whole = floor(x);
  const Floats power = Floats(Words(whole + (0x1p23f + 127)) << 23);
  return exp2_of_fraction(x - whole) * power;
}

inline Ints look_up_bytes(const void* table, Ints indices) {
  return Ints(
      _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load_as<__m128i>(table)), __m256i(indices)));
}

}  // namespace
}  // namespace attn8
