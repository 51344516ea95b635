#include "simd/avx2.h"
// The primitives come first.
#include "kernels/assemble.h"

namespace attn8 {
namespace {

// AVX2 has no byte dot product. Pairs of products are summed in wrapping 16-bit lanes instead, two
// to a word, which is exact whenever the final sums fit.
struct Avx2Int8 : Int8 {
  using Sums [[gnu::vector_size(32)]] = uint16_t;
  static constexpr int kRunTerms = kRun;
  static constexpr int kAccumulators = 2;

  // A pair of products, 2 * 180 * 90, stays below the point where the instruction saturates.
  static constexpr int kMaxTokenCode = 90;
  static constexpr int kMaxValueCode = 90;
  static constexpr int kQueryOffset = 90;
  // Rounding 32 terms adds at most 2.83 to a norm, and 180.83^2 fits a signed 16-bit lane.
  static constexpr float kMaxTokenNorm = 178;
  static constexpr float kMaxValueNorm = 178;

  static Sums dot(Sums sums, Ints unsigned_codes, Ints signed_codes) {
    return sums + Sums(_mm256_maddubs_epi16(__m256i(unsigned_codes), __m256i(signed_codes)));
  }
  static Floats total(Sums sums) {
    return to_floats(Ints(_mm256_madd_epi16(__m256i(sums), _mm256_set1_epi16(1))));
  }
};

struct Avx2Int16 : Int16 {
  static Sums dot(Sums sums, Ints a, Ints b) {
    return sums + Ints(_mm256_madd_epi16(__m256i(a), __m256i(b)));
  }
};

}  // namespace

extern constinit const Kernel kAvx2Kernel = assemble<Avx2Int8, Avx2Int16>();

}  // namespace attn8
