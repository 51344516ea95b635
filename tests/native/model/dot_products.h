// x86's integer dot products in software, after Intel's Software Developer's Manual.
#pragma once

#include <algorithm>
#include <iterator>

#include "simd/plain.h"

namespace attn8 {
namespace {

template <class T>
struct Elements {
  explicit Elements(Ints x) { std::memcpy(at, &x, sizeof x); }
  Ints vector() const { return load_as<Ints>(at); }
  T at[sizeof(Ints) / sizeof(T)];
};

// VPDPBUSD and VPDPWSSD: neither saturates.
template <class A, class B>
Ints add_products(Ints sums, Ints a, Ints b) {
  Elements<uint32_t> result(sums);
  const Elements<A> left(a);
  const Elements<B> right(b);
  for (size_t i = 0; i < std::size(left.at); ++i) {
    result.at[i * sizeof(A) / 4] += static_cast<uint32_t>(left.at[i] * right.at[i]);
  }
  return result.vector();
}

inline Ints splat_int16(uint16_t x) { return splat(x * 0x10001); }

// VPMADDWD.
inline Ints add_int16_pairs(Ints a, Ints b) { return add_products<int16_t, int16_t>(Ints{}, a, b); }

// VPMADDUBSW saturates each pair.
inline Ints add_byte_pairs(Ints a, Ints b) {
  Elements<int16_t> result(Ints{});
  const Elements<uint8_t> left(a);
  const Elements<int8_t> right(b);
  for (size_t i = 0; i < std::size(left.at); i += 2) {
    const int pair = left.at[i] * right.at[i] + left.at[i + 1] * right.at[i + 1];
    result.at[i / 2] = std::clamp(pair, -32768, 32767);
  }
  return result.vector();
}

}  // namespace
}  // namespace attn8
