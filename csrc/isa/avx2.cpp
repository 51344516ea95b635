#include "simd/avx2.h"
// The primitives come first.
#include "isa/byte_pairs.h"
#include "kernels/assemble.h"

namespace attn8 {
namespace {

struct Avx2Int8 : BytePairs {
  static Sums dot(Sums sums, Ints unsigned_codes, Ints signed_codes) {
    return sums + Sums(_mm256_maddubs_epi16(__m256i(unsigned_codes), __m256i(signed_codes)));
  }
  static Ints widened(Sums sums, Ints factors = splat(0x10001)) {
    return Ints(_mm256_madd_epi16(__m256i(sums), __m256i(factors)));
  }
  static Floats total(Sums sums) { return to_floats(widened(sums)); }
};

struct Avx2Int16 : Int16 {
  static Sums dot(Sums sums, Ints a, Ints b) {
    return sums + Ints(_mm256_madd_epi16(__m256i(a), __m256i(b)));
  }
};

}  // namespace

extern constinit const Kernel kernel_avx2 = assemble<Avx2Int8, Avx2Int16>();

}  // namespace attn8
