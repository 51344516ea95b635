// The rotation of a linear layer's inputs, which spreads a loud channel over the whole row.
//
// It is a Kronecker product: Hadamard's matrix within a slice, and across the slices a matrix for
// each prime factor of their count. All are symmetric, so the rotation is its own inverse.
#pragma once

#include <cstdint>

namespace attn8 {

#define ATTN8_CONSTANT(name, value) constexpr int name = value;
#include "spec/weight_format.inc"

constexpr int kSliceWords = kSlice / 4;

// Up to here an odd prime's matrix is a reflection, which would hardly mix a larger one.
constexpr int kLargestReflectedPrime = 5;

struct Rotation {
  Rotation() = default;
  explicit Rotation(int slices);

  int twos = 1;            // The product of the even factors.
  uint8_t primes[8] = {};  // The odd ones, smallest first, and then zeros.
  float scale = 0;         // The kernels' butterflies leave this factor out.
};

// Item i * j % prime of it is item (i, j) of the orthonormal Hartley matrix.
const float* hartley_wave(int prime);

}  // namespace attn8
