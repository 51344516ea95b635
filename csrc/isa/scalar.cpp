// The portable kernel: slow, and right on every CPU.
#include "simd/portable.h"
// The primitives come first.
#include "kernels/assemble.h"

namespace attn8 {
namespace {

template <int kBits>
inline Ints signed_field(Ints word, int index) {
  return Ints(Words(word) << (32 - kBits * (index + 1))) >> (32 - kBits);
}

struct PortableInt8 : Int8 {
  static Sums dot(Sums sums, Ints unsigned_codes, Ints signed_codes) {
    for (int i = 0; i < 4; ++i) {
      // It wraps, as the instructions do. The codes' offset may overflow before it cancels.
      const Ints products = (unsigned_codes >> 8 * i & 255) * signed_field<8>(signed_codes, i);
      sums = Ints(Words(sums) + Words(products));
    }
    return sums;
  }
};

struct PortableInt16 : Int16 {
  static Sums dot(Sums sums, Ints a, Ints b) {
    for (int i = 0; i < 2; ++i) sums += signed_field<16>(a, i) * signed_field<16>(b, i);
    return sums;
  }
};

}  // namespace

extern constinit const Kernel kernel_scalar = assemble<PortableInt8, PortableInt16>();

}  // namespace attn8
