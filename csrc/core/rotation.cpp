#include "core/rotation.h"

#include <cmath>
#include <numbers>
#include <vector>

namespace attn8 {

Rotation::Rotation(int slices) {
  int mixed = 1, count = 0;
  for (int prime = 2; prime <= kLargestMixedPrime && prime <= slices; ++prime) {
    for (; slices % prime == 0; slices /= prime) {
      if (mixed * prime > kMostMixedSlices) continue;
      mixed *= prime;
      if (prime == 2) twos *= 2;
      if (prime != 2) primes[count++] = prime;
    }
  }
  scale = 1 / std::sqrt(static_cast<float>(kSlice * twos));
}

const float* hartley_wave(int prime) {
  static const std::vector<std::vector<float>> waves = [] {
    std::vector<std::vector<float>> all(kLargestMixedPrime + 1);
    for (int size = 1; size <= kLargestMixedPrime; size += 2) {
      for (int i = 0; i < size; ++i) {
        const double angle = 2 * std::numbers::pi * i / size;
        all[size].push_back((std::cos(angle) + std::sin(angle)) / std::sqrt(size));
      }
    }
    return all;
  }();
  return waves[prime].data();
}

}  // namespace attn8
