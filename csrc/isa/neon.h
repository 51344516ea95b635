#pragma once

#include "simd/neon.h"
// The primitives come first.
#include "kernels/assemble.h"

namespace attn8 {
namespace {

// Arm has no 16-bit dot product, so each word's two products are summed apart until the end.
struct NeonInt16 : Int16 {
  static constexpr int kTileRows = 4;

  struct Sums {
    Sums() = default;
    explicit Sums(Ints /*zeros*/) {}
    Ints low{}, high{};
  };

  static Sums dot(Sums sums, Ints a, Ints b) {
    sums.low = vmlal_s16(sums.low, vget_low_s16(int16x8_t(a)), vget_low_s16(int16x8_t(b)));
    sums.high = vmlal_high_s16(sums.high, int16x8_t(a), int16x8_t(b));
    return sums;
  }
  static Floats total(Sums sums) { return to_floats(vpaddq_s32(sums.low, sums.high)); }
};

}  // namespace
}  // namespace attn8
