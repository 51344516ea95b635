// Stands in for the header of this name, on any CPU.
#pragma once

namespace attn8 {
namespace {
constexpr int kLanes = 8;
constexpr int kVectorRegisters = 16;
}  // namespace
}  // namespace attn8

#include "dot_products.h"

namespace attn8 {
namespace {

using __m256i = Ints;
constexpr auto _mm256_dpbusd_avx_epi32 = add_products<uint8_t, int8_t>;
constexpr auto _mm256_dpwssd_avx_epi32 = add_products<int16_t, int16_t>;
constexpr auto _mm256_set1_epi16 = splat_int16;
constexpr auto _mm256_madd_epi16 = add_int16_pairs;
constexpr auto _mm256_maddubs_epi16 = add_byte_pairs;

}  // namespace
}  // namespace attn8

#include "dot_products.h"

namespace attn8 {
namespace {

using __m256i = Ints;
constexpr auto _mm256_dpbusd_avx_epi32 = add_products<uint8_t, int8_t>;
constexpr auto _mm256_dpwssd_avx_epi32 = add_products<int16_t, int16_t>;

inline Ints _mm256_set1_epi16(uint16_t x) { return splat(x * 0x10001); }
inline Ints _mm256_madd_epi16(Ints a, Ints b) {
  return add_products<int16_t, int16_t>(Ints{}, a, b);
}

// VPMADDUBSW saturates each pair.
inline Ints _mm256_maddubs_epi16(Ints a, Ints b) {
  Elements<int16_t> result(Ints{});
  const Elements<uint8_t> left(a);
  const Elements<int8_t> right(b);
  for (int i = 0; i < 32; i += 2) {
    const int pair = left.at[i] * right.at[i] + left.at[i + 1] * right.at[i + 1];
    result.at[i / 2] = std::clamp(pair, -32768, 32767);
  }
  return result.vector();
}

}  // namespace
}  // namespace attn8
