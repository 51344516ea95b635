#include "simd/avx512.h"
// The primitives come first.
#include "kernels/assemble.h"

namespace attn8 {
namespace {

// Written as assembly because GCC 12 copies the accumulator around each of the intrinsics.
struct VnniInt8 : Int8 {
  static Sums dot(Sums sums, Ints unsigned_codes, Ints signed_codes) {
    asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(unsigned_codes), "v"(signed_codes));
    return sums;
  }
};

struct VnniInt16 : Int16 {
  static Sums dot(Sums sums, Ints a, Ints b) {
    asm("vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
    return sums;
  }
};

}  // namespace

extern constinit const Kernel kAvx512VnniKernel = assemble<VnniInt8, VnniInt16>();

}  // namespace attn8
