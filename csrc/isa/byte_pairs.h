#pragma once

#include "kernels/codec.h"

namespace attn8 {
namespace {

// Before VNNI, x86 has no byte dot product. Pairs of products are summed in wrapping 16-bit lanes
// instead, two to a word, which is exact whenever the final sums fit.
struct BytePairs : Int8 {
  using Sums [[gnu::vector_size(4 * kLanes)]] = uint16_t;
  static constexpr int kRunTerms = kRun;
  static constexpr int kAccumulators = 2;

  // A pair of products, 2 * 180 * 90, stays below the point where the instruction saturates.
  static constexpr int kMaxTokenCode = 90;
  static constexpr int kMaxValueCode = 90;
  static constexpr int kQueryOffset = 90;
  // Rounding 32 terms adds at most 2.83 to a norm, and 180.83^2 fits a signed 16-bit lane.
  static constexpr float kMaxTokenNorm = 178;
  static constexpr float kMaxValueNorm = 178;
};

}  // namespace
}  // namespace attn8
