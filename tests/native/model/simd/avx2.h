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
