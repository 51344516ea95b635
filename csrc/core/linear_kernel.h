// What a linear layer needs from an instruction set, and the data that they hand each other.
#pragma once

#include "core/weights.h"

namespace attn8 {

// Blocks of tokens and of outputs start at multiples of these, which whole register tiles fill.
constexpr int kTokenAlign = 96, kMaxPanel = 64;
// A panel of more would not stay in the second cache.
constexpr int kMostSlicesAtOnce = 64;

// Of one run of one token, where products are summed in 16 bits. Each word has two halves.
struct TokenRun {
  int32_t start;   // Cancels the offset of the weights' codes.
  int32_t factor;  // Its slice's step, in those of its row.
};
constexpr int kSliceRuns = kSliceWords / kRunWords;

// What predicts the noise on a token's outputs. Both are after the gains.
struct TokenGrain {
  float squared_step, squared_norm;
};

// Tokens in 8 bits, a row for each plane. A second plane holds what rounding left of the first.
// Rows come in groups, as many as a register tile has.
struct PackedTokens {
  int planes;
  int32_t* words;      // [group][slice][row][kSliceWords]
  TokenRun* runs;      // [group][run][row]
  int32_t* starts;     // [row]: cancels the offset of the weights' codes, unless the runs do.
  float* steps;        // [row]: NaN for a token that is not finite.
  TokenGrain* grains;  // [token]
};

// Some consecutive tokens and outputs.
struct LinearBlock {
  const CodedMatrix* weights;
  PackedTokens tokens;
  int first_token, last_token;
  int64_t first, last;
  Matrix bias;
  const float* offsets;  // [token]: its product with the centre. Null for none.
  Matrix out;            // From token 0 and output 0.
  int32_t* work;         // kMaxPanel words for each row of whole groups.
  int32_t* expanded;  // For codes of 4 bits: room for as much of a panel as is multiplied at once.
};

// A packed pixel that one tap reads, and the output pixels of a tile that get the product. There
// are several where the image is enlarged as it is read.
constexpr int kMostTargets = 4;
struct TapPixel {
  int32_t slot;
  uint16_t targets[kMostTargets];
};

// Some output pixels of a convolution, and some of its filters.
struct PatchBlock {
  const CodedMatrix* weights;
  PackedTokens pixels;  // In groups of one.
  int taps, targets;
  // Each tap has whole groups. They are filled up with a pixel of zeros, whose target is `count`.
  const TapPixel* reads;
  const int* tap_starts;  // [taps + 1]
  int count;
  char* const* outs;  // [count]: where each pixel's first filter goes.
  Dtype dtype;
  int first, last;
  const float* bias;  // Padded to whole panels.
  float* totals;      // [count + 1][kMaxPanel]
  int32_t* work;      // For a group: its words, and kMaxPanel sums for each of its rows.
};

// An output whose noise is at the limit has a signal of one, and none counts for more than this.
// So a few loud outputs cannot hide the noise on the others.
constexpr float kMostSignal = 9;

constexpr int kFloatChunk = 128;  // The most outputs of multiply_floats.

// Each `work` is that of thread_work.
struct LinearKernel {
  int group;  // Rows of packed tokens.
  void (*encode_row)(const Matrix& weights, const CodedMatrix&, int64_t row, float stretch,
                     float* work);
  void (*decode_row)(const CodedMatrix&, int64_t row, const Matrix& out, float* work);
  void (*pack)(const CodedMatrix&, const Matrix& in, const PackedTokens&, int first, int last,
               float* work);
  void (*multiply)(const LinearBlock&);
  // The same two for a convolution, which packs each pixel by itself.
  decltype(pack) pack_pixels;
  void (*multiply_patches)(const PatchBlock&);
  // Whether a token's outputs have a mean signal of one. An output of unit size has `gain` squared.
  bool (*has_signal)(const CodedMatrix&, const Matrix& out, float gain);
  // Of padded rows of floats with some rows of the float weights. Writes [token][kFloatChunk].
  void (*multiply_floats)(const float* tokens, int count, const Matrix& weights, int inputs,
                          int outputs, float* out);
  float (*dot)(const float* a, const float* b, int padded_width);
  // From floats that are padded to whole vectors, to a dense row of any float type.
  void (*write_row)(const float* values, int width, const Matrix& row);
};

}  // namespace attn8
