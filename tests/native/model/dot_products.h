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

}  // namespace
}  // namespace attn8
