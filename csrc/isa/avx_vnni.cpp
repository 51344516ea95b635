#include "simd/avx2.h"
// The primitives come first.
#include "kernels/assemble.h"

namespace attn8 {
namespace {

// Two instructions a cycle, of five cycles each, need at least ten accumulators.
constexpr int kVnniTileRows = 6;

struct AvxVnniInt8 : Int8 {
  static constexpr int kTileRows = kVnniTileRows;

  static Sums dot(Sums sums, Ints unsigned_codes, Ints signed_codes) {
    return Ints(
        _mm256_dpbusd_avx_epi32(__m256i(sums), __m256i(unsigned_codes), __m256i(signed_codes)));
  }
};

struct AvxVnniInt16 : Int16 {
  static constexpr int kTileRows = kVnniTileRows;

  static Sums dot(Sums sums, Ints a, Ints b) {
    return Ints(_mm256_dpwssd_avx_epi32(__m256i(sums), __m256i(a), __m256i(b)));
  }
};

}  // namespace

extern constinit const Kernel kernel_avx_vnni = assemble<AvxVnniInt8, AvxVnniInt16>();

}  // namespace attn8
