#pragma once

#include "simd/avx512.h"
// The primitives come first.
#include "kernels/assemble.h"

namespace attn8 {
namespace {

struct VnniInt8 : Int8 {
  static Sums dot(Sums sums, Ints unsigned_codes, Ints signed_codes) {
    return Ints(_mm512_dpbusd_epi32(__m512i(sums), __m512i(unsigned_codes), __m512i(signed_codes)));
  }
};

struct VnniInt16 : Int16 {
  static Sums dot(Sums sums, Ints a, Ints b) {
    return Ints(_mm512_dpwssd_epi32(__m512i(sums), __m512i(a), __m512i(b)));
  }
};

}  // namespace
}  // namespace attn8
