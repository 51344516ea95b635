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

inline Floats bias_at(const TileMask& tile, int query, int key) {
  return load_as<Floats>(tile.bias + query * tile.bias_stride + 4 * key);
}

// Floats are used where they lie, unless the strip or the tile overhangs them.
inline void locate_bias(const Matrix& mask, int rows, int keys, TileMask& tile) {
  const bool repeats = mask.row_stride == 0;
  tile.bias = mask.data;
  tile.bias_stride = mask.row_stride;
  if (mask.dtype == Dtype::kFloat32 && mask.column_stride == 4 && keys == kTile &&
      (repeats || rows == kStrip)) {
    return;
  }
  for (int i = 0; i < (repeats ? 1 : kStrip); ++i) {
    float* const bias = tile.decoded + i * kTile;
    decode_row(mask, i < rows ? i : 0, keys, bias);
    std::fill(bias + keys, bias + kTile, bias[0]);
  }
  tile.bias = reinterpret_cast<const char*>(tile.decoded);
  tile.bias_stride = repeats ? 0 : kTile * sizeof(float);
}

inline BiasKind read_bias(const Matrix& mask, int rows, int keys, TileMask& tile) {
  const int distinct_rows = mask.row_stride == 0 ? 1 : rows;
  locate_bias(mask, rows, keys, tile);
  const auto reduce = [&](auto result, auto term) __attribute__((always_inline)) {
    for (int i = 0; i < distinct_rows; ++i) {
      auto of_row = term(bias_at(tile, i, 0));
#pragma GCC unroll 16
      for (int j = kLanes; j < kTile; j += kLanes) of_row = max(of_row, term(bias_at(tile, i, j)));
      result = max(result, of_row);
    }
    return result;
  };
  const Ints largest_bits = reduce(Ints{}, magnitude_bits);
  if (!any(largest_bits != 0)) return BiasKind::kZero;
  if (!any(largest_bits > as_ints(splat(kMild)))) return BiasKind::kMild;
  if (any(largest_bits > as_ints(splat(kInfinity)))) return BiasKind::kGeneral;
  const Floats highest = reduce(splat(-kInfinity), [](Floats x) { return x; });
  if (!any(highest > -kInfinity)) return BiasKind::kHidden;
  return any(highest > kFaint) ? BiasKind::kGeneral : BiasKind::kFaint;
}

}  // namespace
}  // namespace attn8
