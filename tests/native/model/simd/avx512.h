// Stands in for the header of this name, on any CPU.
#pragma once

namespace attn8 {
namespace {
constexpr int kLanes = 16;
constexpr int kVectorRegisters = 32;
}  // namespace
}  // namespace attn8

#include "dot_products.h"

namespace attn8 {
namespace {

using __m512i = Ints;
constexpr auto _mm512_dpbusd_epi32 = add_products<uint8_t, int8_t>;
constexpr auto _mm512_dpwssd_epi32 = add_products<int16_t, int16_t>;
constexpr auto _mm512_set1_epi16 = splat_int16;
constexpr auto _mm512_madd_epi16 = add_int16_pairs;
constexpr auto _mm512_maddubs_epi16 = add_byte_pairs;

}  // namespace
}  // namespace attn8
