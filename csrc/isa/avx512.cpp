#include "simd/avx512.h"
// The primitives come first.
#include "isa/byte_pairs.h"
#include "kernels/assemble.h"

namespace attn8 {
namespace {

struct Avx512Int8 : BytePairs {
  static Sums dot(Sums sums, Ints unsigned_codes, Ints signed_codes) {
    return sums + Sums(_mm512_maddubs_epi16(__m512i(unsigned_codes), __m512i(signed_codes)));
  }
  static Ints widened(Sums sums, Ints factors = splat(0x10001)) {
    return Ints(_mm512_madd_epi16(__m512i(sums), __m512i(factors)));
  }
  static Floats total(Sums sums) { return to_floats(widened(sums)); }
};

struct Avx512Int16 : Int16 {
  static Sums dot(Sums sums, Ints a, Ints b) {
    return sums + Ints(_mm512_madd_epi16(__m512i(a), __m512i(b)));
  }
};

}  // namespace

extern constinit const Kernel kernel_avx512 = assemble<Avx512Int8, Avx512Int16>();

}  // namespace attn8
