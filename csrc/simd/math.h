// Arithmetic and data movement built on one instruction set's primitives, which come first.
#pragma once

#include <bit>

namespace attn8 {
namespace {

// kScale * 2^x. Exact at whole x; zero at minus infinity; NaN stays NaN.
// Largest relative error by degree: 2: 2.7e-3, 3: 1.1e-4, 5: 2e-7.
template <int kDegree, int kScale = 1>
inline Floats exp2(Floats x) {
  return exp2_from_fraction(x, [](Floats f) {
    constexpr float s = kScale;
    if constexpr (kDegree == 2) {
      return s + f * (s * 0.66023f + f * (s * 0.33977f));
    } else if constexpr (kDegree == 3) {
      return s + f * (s * 0.695424f + f * (s * 0.226308f + f * (s * 0.078268f)));
    } else {
      static_assert(kDegree == 5 && kScale == 1);
      const Floats tail = 0.05582631f + f * (0.00898934f + f * 0.00187758f);
      return 1.0f + f * (0.69315308f + f * (0.24015361f + f * tail));
    }
  });
}

inline Floats tanh(Floats x) {
  const Floats square = x * x;
  const Floats series =
      x + x * square * (-1.0f / 3 + square * (2.0f / 15 - square * (17.0f / 315)));
  // The quotient cancels near zero, and is 1 to the last bit from 10 on.
  const Floats growth = exp2<5>(min(splat(10.0f), x) * 2.88539008f);
  return square < 0.04f ? series : (growth - 1.0f) / (growth + 1.0f);
}

constexpr float kLargestE4m3 = 448;

// The nearest E4M3 number, ties to even, for |x| up to kLargestE4m3.
inline Floats round_to_e4m3(Floats x) {
  const Floats binade = max(as_floats(as_ints(x) & 0x7f800000), splat(0x1p-6f));
  const Floats shifter = binade * 0x1.8p20f;
  return (x + shifter) - shifter;
}

template <int kHalf>
struct Interleave {
  static constexpr int of(int i) { return i / 4 * 4 + kHalf * 2 + i % 4 / 2 + i % 2 * kLanes; }
};

template <int kBlock, int kHalf>
struct PairBlocks {
  static constexpr int of(int i) {
    return (i & ~kBlock) + kHalf * kBlock + (i & kBlock ? kLanes : 0);
  }
};

template <int kDistance>
struct Neighbour {
  static constexpr int of(int i) { return i ^ kDistance; }
};

template <int kBlock>
[[gnu::always_inline]] inline void swap_blocks(Floats (&rows)[kLanes]) {
  if constexpr (kBlock < kLanes) {
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) {
      if (i & kBlock) continue;
      const Floats upper = rows[i], lower = rows[i + kBlock];
      rows[i] = shuffle<PairBlocks<kBlock, 0>>(upper, lower);
      rows[i + kBlock] = shuffle<PairBlocks<kBlock, 1>>(upper, lower);
    }
    swap_blocks<2 * kBlock>(rows);
  }
}

// Transposes a square of kLanes by kLanes floats: calls put(i, column i) for the rows get(i).
template <class Get, class Put>
[[gnu::always_inline]] inline void transpose(Get get, Put put) {
  Floats rows[kLanes];
#pragma GCC unroll 4
  for (int i = 0; i < kLanes; i += 4) {
    const Floats a = get(i), b = get(i + 1), c = get(i + 2), d = get(i + 3);
    const Floats ac_low = shuffle<Interleave<0>>(a, c), ac_high = shuffle<Interleave<1>>(a, c);
    const Floats bd_low = shuffle<Interleave<0>>(b, d), bd_high = shuffle<Interleave<1>>(b, d);
    rows[i] = shuffle<Interleave<0>>(ac_low, bd_low);
    rows[i + 1] = shuffle<Interleave<1>>(ac_low, bd_low);
    rows[i + 2] = shuffle<Interleave<0>>(ac_high, bd_high);
    rows[i + 3] = shuffle<Interleave<1>>(ac_high, bd_high);
  }
  swap_blocks<4>(rows);
#pragma GCC unroll 16
  for (int i = 0; i < kLanes; ++i) put(i, rows[i]);
}

[[gnu::always_inline]] inline void transpose(const float* from, int from_stride, float* to,
                                             int to_stride) {
  transpose([&](int i) { return load(from + i * from_stride); },
            [&](int i, Floats x) { store(to + i * to_stride, x); });
}

// The largest of lanes that hold magnitudes, NaN above all.
template <int kDistance = kLanes / 2>
inline float largest_magnitude(Floats x) {
  if constexpr (kDistance == 0) {
    return x[0];
  } else {
    const Ints other = as_ints(shuffle<Neighbour<kDistance>>(x, x));
    return largest_magnitude<kDistance / 2>(as_floats(max(as_ints(x), other)));
  }
}

template <int kDistance = kLanes / 2, class Vector>
inline auto sum_of_lanes(Vector x) {
  if constexpr (kDistance == 0) {
    return x[0];
  } else {
    const Vector other = Vector(shuffle<Neighbour<kDistance>>(Floats(x), Floats(x)));
    return sum_of_lanes<kDistance / 2>(x + other);
  }
}

// A condition that holds in lane i when bit i is set.
inline Ints lanes_of(uint64_t bits) {
  Ints bit{};
  for (int i = 0; i < kLanes; ++i) bit[i] = 1 << i;
  return (splat(static_cast<int32_t>(bits)) & bit) != 0;
}

inline bool any(Ints condition) { return lane_bits(condition) != 0; }

}  // namespace
}  // namespace attn8
