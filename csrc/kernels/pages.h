// Multiplies a few float rows with a block of a cache's page, where it lies.
//
// A block's offsets and steps are folded into the rows, so its codes only need converting.
#pragma once

#include "kernels/read.h"

namespace attn8 {
namespace {

constexpr int kRowsAtOnce = 4;

// As many as leave registers for the rows' factors.
constexpr int vectors_at_once(int rows) {
  return rows == 1 ? 8 : rows == 2 || kVectorRegisters == 32 ? 4 : 2;
}

struct CodeMatrix {
  const char* codes;
  int terms, columns;
  const char* ahead;  // Fetched at the pace at which the codes are read.
};

// Calls finish(row, column, the sum over t of factors[row][t] * code[t][column]).
template <int kBits, int kRows, int kVectors, class Finish>
[[gnu::always_inline]] inline void multiply_columns(const float (*factors)[kMaxWidth],
                                                    CodeMatrix& matrix, int first, Finish finish) {
  constexpr int kTermsPerLoad = kBits == 4 ? 2 : 1, kBytes = kBits == 16 ? 2 : 1;
  constexpr int kBytesPerStep = kVectors * kLanes * kBytes;
  const int64_t stride = matrix.columns * kBytes;
  const char* from = matrix.codes + first * kBytes;
  uintptr_t ahead = reinterpret_cast<uintptr_t>(matrix.ahead);
  Floats sums[kRows][kVectors] = {};
  for (int t = 0, terms = matrix.terms; t < terms; t += kTermsPerLoad) {
    for (int byte = 0; byte < kBytesPerStep; byte += 64)
      __builtin_prefetch(reinterpret_cast<const void*>(ahead + byte));
#pragma GCC unroll 2
    for (int half = 0; half < kTermsPerLoad; ++half) {
#pragma GCC unroll 8
      for (int v = 0; v < kVectors; ++v) {
        const char* const at = from + v * kLanes * kBytes;
        const Ints stored = kBits == 16 ? load_uint16(at) : load_uint8(at);
        const Floats codes = to_floats(kBits != 4 ? stored : half ? stored >> 4 : stored & 15);
#pragma GCC unroll 4
        for (int r = 0; r < kRows; ++r) sums[r][v] += factors[r][t + half] * codes;
      }
    }
    from += stride;
    ahead += kBytesPerStep;
  }
  matrix.ahead = reinterpret_cast<const char*>(ahead);
#pragma GCC unroll 4
  for (int r = 0; r < kRows; ++r) {
#pragma GCC unroll 8
    for (int v = 0; v < kVectors; ++v) finish(r, first + v * kLanes, sums[r][v]);
  }
}

template <int kBits, int kRows, int kVectors = vectors_at_once(kRows)>
void multiply_rows(const float (*factors)[kMaxWidth], CodeMatrix matrix, int first,
                   float (*out)[kMaxWidth]) {
  for (; first + kVectors * kLanes <= matrix.columns; first += kVectors * kLanes) {
    multiply_columns<kBits, kRows, kVectors>(
        factors, matrix, first, [out](int r, int column, Floats x) { store(out[r] + column, x); });
  }
  if constexpr (kVectors * kLanes > kRowAlign) {
    if (first < matrix.columns)
      multiply_rows<kBits, kRows, kVectors / 2>(factors, matrix, first, out);
  }
}

template <int kBits>
inline void multiply_codes(const float (*factors)[kMaxWidth], int rows, const CodeMatrix& matrix,
                           float (*out)[kMaxWidth]) {
  switch (rows) {
    case 1: return multiply_rows<kBits, 1>(factors, matrix, 0, out);
    case 2: return multiply_rows<kBits, 2>(factors, matrix, 0, out);
    case 3: return multiply_rows<kBits, 3>(factors, matrix, 0, out);
    default: return multiply_rows<kBits, kRowsAtOnce>(factors, matrix, 0, out);
  }
}

inline void multiply_codes(int bits, const float (*factors)[kMaxWidth], int rows,
                           const CodeMatrix& matrix, float (*out)[kMaxWidth]) {
  if (bits == 4) return multiply_codes<4>(factors, rows, matrix, out);
  if (bits == 8) return multiply_codes<8>(factors, rows, matrix, out);
  multiply_codes<16>(factors, rows, matrix, out);
}

struct BlockHeader {
  const char* data;
  int padded_width;

  Floats lows(int c) const { return load_as<Floats>(data + 4 * c); }
  Floats steps(int c) const { return decode<Dtype::kBfloat16>(data + 4 * padded_width + 2 * c); }
  Floats sizes(int j) const { return decode<Dtype::kBfloat16>(data + 6 * padded_width + 2 * j); }
};

inline void prefetch_header(const PageBlock& block, int padded_width) {
  for (int byte = 0; block.header && byte < 6 * padded_width; byte += 64)
    __builtin_prefetch(block.header + byte);
}

// Returns the sum over the rows of the variance that rounding the keys put on a score.
inline float score_block(const DirectTile& tile, const DirectRow* rows, int count,
                         float (*scores)[kTile]) {
  const int padded_width = round_up(tile.keys.rows->width, kRowAlign);
  const BlockHeader header{tile.key_block.header, padded_width};
  alignas(64) float factors[kRowsAtOnce][kMaxWidth], products[kRowsAtOnce][kMaxWidth];
  prefetch_header(tile.value_block, padded_width);
  Floats squares{};
  for (int first = 0; first < count; first += kRowsAtOnce) {
    const int own = std::min(kRowsAtOnce, count - first);
    float offsets[kRowsAtOnce];
    for (int r = 0; r < own; ++r) {
      Floats offset{};
      for (int c = 0; c < padded_width; c += kLanes) {
        const Floats query = load(rows[first + r].query + c), factor = query * header.steps(c);
        offset += query * header.lows(c);
        squares += factor * factor;
        store(factors[r] + c, factor);
      }
      offsets[r] = sum_of_lanes(offset);
    }
    multiply_codes(tile.key_block.bits, factors, own,
                   {tile.key_block.body, padded_width, kTile, tile.value_block.body}, products);
    for (int r = 0; r < own; ++r) {
      for (int j = 0; j < kTile; j += kLanes)
        store(scores[first + r] + j, load(products[r] + j) + offsets[r]);
    }
  }
  return sum_of_lanes(squares) / 12;
}

// Codes are finite, so a weight of zero hides its token.
inline void add_block(const DirectTile& tile, const float (*weights)[kTile], const float* shrinks,
                      const DirectRow* rows, int count) {
  const int padded_width = round_up(tile.values.rows->width, kRowAlign);
  const BlockHeader header{tile.value_block.header, padded_width};
  alignas(64) float factors[kRowsAtOnce][kMaxWidth], products[kRowsAtOnce][kMaxWidth];
  prefetch_header(tile.next_key_block, padded_width);
  for (int first = 0; first < count; first += kRowsAtOnce) {
    const int own = std::min(kRowsAtOnce, count - first);
    float totals[kRowsAtOnce];
    for (int r = 0; r < own; ++r) {
      Floats total{};
      for (int j = 0; j < kTile; j += kLanes) {
        const Floats factor = load(weights[first + r] + j) * header.sizes(j);
        total += factor;
        store(factors[r] + j, factor);
      }
      totals[r] = sum_of_lanes(total);
    }
    const char* const ahead =
        (tile.next_key_block.body ? tile.next_key_block : tile.value_block).body;
    multiply_codes(tile.value_block.bits, factors, own,
                   {tile.value_block.body, kTile, padded_width, ahead}, products);
    for (int r = 0; r < own; ++r) {
      float* const sums = rows[first + r].sums;
      for (int c = 0; c < padded_width; c += kLanes) {
        const Floats added = load(products[r] + c) * header.steps(c) + totals[r] * header.lows(c);
        store(sums + c, load(sums + c) * shrinks[first + r] + added);
      }
    }
  }
}

}  // namespace
}  // namespace attn8
