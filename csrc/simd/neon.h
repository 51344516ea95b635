// Vector primitives for AArch64. simd/plain.h defines what each one means.
#pragma once

#include <arm_neon.h>

namespace attn8 {
namespace {
constexpr int kLanes = 4;
constexpr int kVectorRegisters = 32;
}  // namespace
}  // namespace attn8

#include "simd/vector.h"

namespace attn8 {
namespace {

inline Ints load_uint8(const void* from) {
  return Ints(vmovl_u16(vget_low_u16(vmovl_u8(vcreate_u8(load_as<uint32_t>(from))))));
}

inline Ints load_uint16(const void* from) { return Ints(vmovl_u16(load_as<uint16x4_t>(from))); }

inline void store_uint16(void* to, Ints x) {
  const uint16x4_t items = vmovn_u32(uint32x4_t(x));
  std::memcpy(to, &items, sizeof items);
}

inline Floats load_float16(const void* from) { return vcvt_f32_f16(load_as<float16x4_t>(from)); }

inline void store_float16(void* to, Floats x) {
  const float16x4_t items = vcvt_f16_f32(x);
  std::memcpy(to, &items, sizeof items);
}

inline Ints round_to_ints(Floats x) { return vcvtnq_s32_f32(x); }
inline Floats floor(Floats x) { return vrndmq_f32(x); }
inline Floats sqrt(Floats x) { return vsqrtq_f32(x); }
inline uint64_t lane_bits(Ints condition) { return vaddvq_s32(condition & Ints{1, 2, 4, 8}); }

inline uint64_t nonzero_bits_of_64(const char* bytes) {
  const auto weighted = [&](int quarter) {
    const uint8x16_t items = load_as<uint8x16_t>(bytes + 16 * quarter);
    return vandq_u8(vtstq_u8(items, items), vreinterpretq_u8_u64(vdupq_n_u64(0x8040201008040201)));
  };
  const uint8x16_t sums =
      vpaddq_u8(vpaddq_u8(weighted(0), weighted(1)), vpaddq_u8(weighted(2), weighted(3)));
  return vgetq_lane_u64(vreinterpretq_u64_u8(vpaddq_u8(sums, sums)), 0);
}

inline Ints pack_int8(Ints a, Ints b, Ints c, Ints d) {
  return vsliq_n_s32(vsliq_n_s32(a, b, 8), vsliq_n_s32(c, d, 8), 16);
}

inline Ints pack_uint8(Ints a, Ints b, Ints c, Ints d) { return pack_int8(a, b, c, d); }

template <class Polynomial>
inline Floats exp2_from_fraction(Floats x, Polynomial exp2_of_fraction) {
  x = vmaxq_f32(splat(-127.0f), x);
  const Floats whole = floor(x);
  return exp2_of_fraction(x - whole) * as_floats(Ints((Words(round_to_ints(whole)) + 127) << 23));
}

inline Ints look_up_bytes(const void* table, Ints indices) {
  return Ints(vqtbl1q_u8(load_as<uint8x16_t>(table), uint8x16_t(indices)));
}

}  // namespace
}  // namespace attn8
