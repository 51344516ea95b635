#include "isa/neon.h"

namespace attn8 {
namespace {

// The extension's mixed-sign dot product gives the weights their eighth bit.
struct I8mmInt8 : Int8 {
  static Sums dot(Sums sums, Ints unsigned_codes, Ints signed_codes) {
    return vusdotq_s32(sums, uint8x16_t(unsigned_codes), int8x16_t(signed_codes));
  }
  template <int kLane>
  static Sums dot_lane(Sums sums, Ints unsigned_codes, Ints rows) {
    return vusdotq_laneq_s32(sums, uint8x16_t(unsigned_codes), int8x16_t(rows), kLane);
  }
};

}  // namespace

extern constinit const Kernel kernel_neon_i8mm = assemble<I8mmInt8, NeonInt16>();

}  // namespace attn8
