// Reads a tile of the caller's mask.
#pragma once

#include "kernels/codec.h"
#include "kernels/read.h"

namespace attn8 {
namespace {

inline KeyBits true_keys(const char* row, int64_t stride, int keys) {
  if (stride == 1 && keys == kTile) return nonzero_bits_of_64(row);
  char gathered[kTile] = {};
  for (int j = 0; j < keys; ++j) gathered[j] = row[j * stride];
  return nonzero_bits_of_64(gathered);
}

inline KeyBits keys_above(const Matrix& mask, int row, int keys, float floor) {
  alignas(64) float bias[kTile];
  decode_row(mask, row, keys, bias);
  KeyBits below = 0;
  for (int j = 0; j < keys; j += kLanes) below |= lane_bits(load(bias + j) <= floor) << j;
  return ~below & first_bits(keys);
}

// The same rows of the mask, one tile on.
inline Matrix next_tile(Matrix mask) {
  mask.data =
      reinterpret_cast<char*>(reinterpret_cast<uintptr_t>(mask.data) + kTile * mask.column_stride);
  return mask;
}

inline void read_visible(const Matrix& mask, int rows, int keys, float floor, KeyBits* out) {
  const Matrix ahead = next_tile(mask);
  for (int i = 0; i < rows; ++i) {
    prefetch_row(ahead, i, kTile);
    out[i] = mask.dtype == Dtype::kBool ? true_keys(mask.at(i), mask.column_stride, keys)
                                        : keys_above(mask, i, keys, floor);
  }
}

inline BiasKind read_bias(const Matrix& mask, int rows, int keys, TileMask& tile) {
  const int distinct_rows = mask.row_stride == 0 ? 1 : rows;
  const Matrix ahead = next_tile(mask);
  Floats highest = splat(-kInfinity);
  Ints largest_bits{};
  for (int i = 0; i < distinct_rows; ++i) {
    float* const bias = tile.bias + i * kTile;
    prefetch_row(ahead, i, kTile);
    decode_row(mask, i, keys, bias);
    for (int j = keys; j % kRowAlign; ++j) bias[j] = bias[0];
    for (int j = 0; j < keys; j += kLanes) {
      highest = max(highest, load(bias + j));
      largest_bits = max(largest_bits, magnitude_bits(load(bias + j)));
    }
  }
  if (!any(largest_bits != 0)) return BiasKind::kZero;
  const bool any_nan = any(largest_bits > as_ints(splat(kInfinity)));
  if (!any_nan && !any(highest > -kInfinity)) return BiasKind::kHidden;
  for (int i = distinct_rows; i < kStrip; ++i) {
    std::memcpy(tile.bias + i * kTile, tile.bias, kTile * sizeof(float));
  }
  return any_nan || any(highest > kFaint) ? BiasKind::kGeneral : BiasKind::kFaint;
}

}  // namespace
}  // namespace attn8
