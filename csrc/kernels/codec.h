// A codec is one number format with its dot product. An instruction set derives from the formats
// here, adds `dot`, and narrows the limits that its instructions need narrowed.
#pragma once

#include "core/tiles.h"
#include "simd/math.h"

namespace attn8 {
namespace {

constexpr int kStripVectors = 2;
constexpr int kStrip = kStripVectors * kLanes;
static_assert(kStrip <= kMaxStrip && kRowAlign % kLanes == 0);

struct Codec {
  using Sums = Ints;

  // Rows of the register tile, which is one strip wide.
  static constexpr int kTileRows = kVectorRegisters == 32 ? 8 : 4;
  // Terms per accumulation, and the accumulators within a word that share them pair by pair.
  static constexpr int kRunTerms = kMaxWidth;
  static constexpr int kAccumulators = 1;
  // Limits on the norm of the codes that meet in one accumulator; zero for none.
  static constexpr float kMaxTokenNorm = 0;
  static constexpr float kMaxValueNorm = 0;
  // Added to query codes, for instructions that take one unsigned operand.
  static constexpr int kQueryOffset = 0;
  static constexpr bool kFp8Weights = false;

  static Floats total(Sums sums) { return to_floats(sums); }

  // A matrix unit brings its own `multiply`, and may reorder the packed words of keys and values.
  static constexpr bool kMatrixUnit = false;
  static constexpr int kWordMultiple = 1;
  static void reorder(int32_t*, int /*stride*/, int /*rows*/, int /*words*/) {}
  static void claim_registers() {}
  static void release_registers() {}
};

constexpr int32_t kSignBits = 0x80808080;  // Of the four bytes of a word.

struct Int8 : Codec {
  // Tokens of a linear layer that are multiplied together. Six rows of sums fill the registers.
  static constexpr int kLinearGroup = 6;
  static constexpr int kTermsPerWord = 4;
  static constexpr int kQueryOffset = 128;
  static constexpr int kMaxTokenCode = 127;
  static constexpr int kMaxValueCode = 127;
  static constexpr int kMaxWeightCode = 255;
  static constexpr int kExpDegree = 2;

  static Ints pack_signed(const Floats (&x)[4]) {
    return pack_int8(round_to_ints(x[0]), round_to_ints(x[1]), round_to_ints(x[2]),
                     round_to_ints(x[3]));
  }
  static Ints pack_unsigned(const Floats (&x)[4]) {
    return pack_uint8(round_to_ints(x[0]), round_to_ints(x[1]), round_to_ints(x[2]),
                      round_to_ints(x[3]));
  }
};

struct Int16 : Codec {
  static constexpr int kTermsPerWord = 2;
  static constexpr int kMaxTokenCode = 32767;
  // With rounding, two vectors of this norm have a dot product below 2^31.
  static constexpr float kMaxTokenNorm = 46300;
  // A tile of these products sums to less than 2^31.
  static constexpr int kMaxValueCode = 4095;
  static constexpr int kMaxWeightCode = 8191;
  static constexpr int kExpDegree = 3;

  static Ints pack_signed(const Floats (&x)[2]) {
    return Ints((Words(round_to_ints(x[0])) & 0xffff) | Words(round_to_ints(x[1])) << 16);
  }
  static Ints pack_unsigned(const Floats (&x)[2]) {
    return Ints(Words(round_to_ints(x[0])) | Words(round_to_ints(x[1])) << 16);
  }
};

// For scores so large that 16 bits cannot resolve them.
struct Float32 : Codec {
  using Sums = Floats;
  static constexpr int kTermsPerWord = 1;

  static Ints pack_signed(const Floats (&x)[1]) { return as_ints(x[0]); }
  static Ints pack_unsigned(const Floats (&x)[1]) { return as_ints(x[0]); }
  static Sums dot(Sums sums, Ints a, Ints b) { return sums + as_floats(a) * as_floats(b); }
  static Floats total(Sums sums) { return sums; }
};

// Rounds the softmax weights as an FP8 multiplier would see them, and multiplies in 16 bits.
template <class Wide>
struct Fp8 : Wide {
  static constexpr bool kFp8Weights = true;
  static constexpr int kMaxWeightCode = 16 * static_cast<int>(kLargestE4m3);
};

// The squared norm of the terms that each accumulator of a codec would get.
template <class C, int kChains = C::kTermsPerWord>
struct AccumulatorNorms {
  Floats squares[kChains] = {};

  void add(int term, Floats x) { squares[term * kChains / C::kTermsPerWord] += x * x; }

  Floats largest() const {
    Floats sums[C::kAccumulators] = {};
    for (int i = 0; i < kChains; ++i) sums[i * C::kAccumulators / kChains] += squares[i];
    return max(sums[0], sums[C::kAccumulators - 1]);
  }
};

}  // namespace
}  // namespace attn8
