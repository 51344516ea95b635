// Vector primitives for AVX-512 F, BW, DQ and VL. simd/plain.h defines what each one means.
#pragma once

#include <immintrin.h>

namespace attn8 {
namespace {
constexpr int kLanes = 16;
constexpr int kVectorRegisters = 32;
}  // namespace
}  // namespace attn8

#include "simd/vector.h"

namespace attn8 {
namespace {

constexpr int kRoundDown = _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC;

inline Ints load_uint8(const void* from) {
  return Ints(_mm512_cvtepu8_epi32(load_as<__m128i>(from)));
}

inline Ints load_uint16(const void* from) {
  return Ints(_mm512_cvtepu16_epi32(load_as<__m256i>(from)));
}

inline void store_uint16(void* to, Ints x) {
  const __m256i items = _mm512_cvtepi32_epi16(__m512i(x));
  std::memcpy(to, &items, sizeof items);
}

inline Floats load_float16(const void* from) { return _mm512_cvtph_ps(load_as<__m256i>(from)); }

inline void store_float16(void* to, Floats x) {
  const __m256i items = _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT);
  std::memcpy(to, &items, sizeof items);
}

inline Ints round_to_ints(Floats x) { return Ints(_mm512_cvtps_epi32(x)); }
inline Floats floor(Floats x) { return _mm512_roundscale_ps(x, kRoundDown); }
inline Floats sqrt(Floats x) { return _mm512_sqrt_ps(x); }
inline uint64_t lane_bits(Ints condition) { return _mm512_movepi32_mask(__m512i(condition)); }

inline uint64_t nonzero_bits_of_64(const char* bytes) {
  const __m512i items = load_as<__m512i>(bytes);
  return _mm512_test_epi8_mask(items, items);
}

inline __m512i pack_int16(Ints a, Ints b) { return _mm512_packs_epi32(__m512i(a), __m512i(b)); }

// The pack instructions group bytes by source vector; a word wants one byte from each.
inline Ints group_by_lane(__m512i bytes) {
  const __m512i order = _mm512_set4_epi32(0x0f0b0703, 0x0e0a0602, 0x0d090501, 0x0c080400);
  return Ints(_mm512_shuffle_epi8(bytes, order));
}

inline Ints pack_int8(Ints a, Ints b, Ints c, Ints d) {
  return group_by_lane(_mm512_packs_epi16(pack_int16(a, b), pack_int16(c, d)));
}

inline Ints pack_uint8(Ints a, Ints b, Ints c, Ints d) {
  return group_by_lane(_mm512_packus_epi16(pack_int16(a, b), pack_int16(c, d)));
}

template <class Polynomial>
inline Floats exp2_from_fraction(Floats x, Polynomial exp2_of_fraction) {
  return _mm512_scalef_ps(exp2_of_fraction(_mm512_reduce_ps(x, kRoundDown)), x);
}

inline Ints look_up_bytes(const void* table, Ints indices) {
  return Ints(
      _mm512_shuffle_epi8(_mm512_broadcast_i32x4(load_as<__m128i>(table)), __m512i(indices)));
}

}  // namespace
}  // namespace attn8
