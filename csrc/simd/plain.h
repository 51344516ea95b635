// The primitives in plain C++, at any width. They define what the tuned ones must do.
#pragma once

#include <cmath>

#include "simd/vector.h"

namespace attn8 {
namespace {

template <class T>
inline Ints load_widened(const void* from) {
  T items[kLanes];
  std::memcpy(items, from, sizeof items);
  Ints x;
  for (int i = 0; i < kLanes; ++i) x[i] = items[i];
  return x;
}

inline Ints load_uint8(const void* from) { return load_widened<uint8_t>(from); }
inline Ints load_uint16(const void* from) { return load_widened<uint16_t>(from); }

inline void store_uint16(void* to, Ints x) {
  uint16_t items[kLanes];
  for (int i = 0; i < kLanes; ++i) items[i] = static_cast<uint16_t>(x[i]);
  std::memcpy(to, items, sizeof items);
}

inline Floats load_float16(const void* from) {
  const Ints bits = load_uint16(from);
  const Ints magnitude = bits & 0x7fff;
  const Floats special = as_floats((magnitude << 13) | 0x7f800000);
  return with_sign<15>(magnitude >= 0x7c00 ? special : decode_magnitude<10, 15>(magnitude), bits);
}

inline void store_float16(void* to, Floats x) {
  const Floats size = abs(x);
  const Ints bits = as_ints(min(size, splat(65536.0f)));
  const Ints normal = (bits - (112 << 23) + 0xfff + ((bits >> 13) & 1)) >> 13;
  // Adding one half leaves the float's last place at float16's smallest step.
  const Ints subnormal = as_ints(size + 0.5f) - as_ints(splat(0.5f));
  const Ints magnitude = x != x ? splat(0x7e00) : size < 0x1p-14f ? subnormal : normal;
  store_uint16(to, magnitude | ((as_ints(x) >> 16) & 0x8000));
}

// For |x| below 2^22.
inline Ints round_to_ints(Floats x) {
  const Floats shifter = splat(0x1.8p23f);
  return Ints(Words(x + shifter) - Words(shifter));
}

inline Floats floor(Floats x) {
  const Floats nearest = to_floats(round_to_ints(x));
  return nearest > x ? nearest - 1.0f : nearest;
}

inline Floats sqrt(Floats x) {
  for (int i = 0; i < kLanes; ++i) x[i] = std::sqrt(x[i]);
  return x;
}

inline uint64_t lane_bits(Ints condition) {
  uint64_t bits = 0;
  for (int i = 0; i < kLanes; ++i) bits |= uint64_t{condition[i] != 0} << i;
  return bits;
}

inline uint64_t nonzero_bits_of_64(const char* bytes) {
  uint64_t bits = 0;
  for (int i = 0; i < 64; ++i) bits |= uint64_t{bytes[i] != 0} << i;
  return bits;
}

inline Ints pack_int8(Ints a, Ints b, Ints c, Ints d) {
  return Ints((Words(a) & 255) | (Words(b) & 255) << 8 | (Words(c) & 255) << 16 | Words(d) << 24);
}

inline Ints pack_uint8(Ints a, Ints b, Ints c, Ints d) { return pack_int8(a, b, c, d); }

template <class Polynomial>
inline Floats exp2_from_fraction(Floats x, Polynomial exp2_of_fraction) {
  x = max(splat(-127.0f), x);
  const Floats whole = floor(x);
  return exp2_of_fraction(x - whole) * as_floats(Ints((Words(round_to_ints(whole)) + 127) << 23));
}

// Each byte of the indices picks one of the table's 16.
inline Ints look_up_bytes(const void* table, Ints indices) {
  uint8_t bytes[sizeof indices];
  std::memcpy(bytes, &indices, sizeof bytes);
  for (uint8_t& byte : bytes) byte = static_cast<const uint8_t*>(table)[byte];
  return load_as<Ints>(bytes);
}

}  // namespace
}  // namespace attn8
