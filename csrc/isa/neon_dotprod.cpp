#include "isa/neon.h"

namespace attn8 {
namespace {

// Both operands are signed, so queries need no offset and weights have a bit less.
struct DotprodInt8 : Int8 {
  static constexpr int kQueryOffset = 0;
  static constexpr int kMaxWeightCode = 127;

  static Sums dot(Sums sums, Ints a, Ints b) { return vdotq_s32(sums, int8x16_t(a), int8x16_t(b)); }
  template <int kLane>
  static Sums dot_lane(Sums sums, Ints a, Ints rows) {
    return vdotq_laneq_s32(sums, int8x16_t(a), int8x16_t(rows), kLane);
  }
};

}  // namespace

extern constinit const Kernel kernel_neon_dotprod = assemble<DotprodInt8, NeonInt16>();

}  // namespace attn8
