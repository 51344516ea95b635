// A weight matrix in 8 bits, as it is stored and as every kernel reads it. docs/convert.md defines
// the format.
#pragma once

#include "core/rows.h"
#include "core/threads.h"
#include "core/tiles.h"

namespace attn8 {

struct Kernel;

constexpr int kSlice = 64;  // Inputs that are rotated together, and share a step.
constexpr int kSliceWords = kSlice / 4;
constexpr int kBand = 16;  // Outputs whose codes are interleaved.
// One slice of a band: [band] steps, then [word][band] codes.
constexpr int kBandSliceWords = kBand * (1 + kSliceWords);
constexpr int kCodeOffset = 90;

// Refers to the caller's memory.
struct CodedMatrix {
  // Throws std::invalid_argument unless the bytes are one whole matrix.
  CodedMatrix(char* data, int64_t bytes);

  const int32_t* band(int64_t index) const { return bands + index * slices * kBandSliceWords; }

  int64_t outputs;
  int inputs, slices;
  float* gains;   // [padded input]: multiplies the tokens, and has divided the weights.
  float* centre;  // [padded input]: has been taken from every row. Null for none.
  // [slice]: the variance on an output of unit size, per squared step and squared norm of a token.
  float *noise_of_steps, *noise_of_norms;
  float* inverse_sizes;  // [padded output]: zero for a row of zeros.
  int32_t* live_outputs;
  int32_t* bands;
};

// Fills in all but the header, the gains and the centre. Its steps are `stretch` times the least.
void encode_matrix(const Kernel&, const Matrix& weights, const CodedMatrix&, float stretch,
                   Threads);

// The rows with these indices, or the first `count` if they are null.
void decode_matrix(const Kernel&, const CodedMatrix&, const int64_t* indices, int64_t count,
                   const Matrix& out, Threads);

// Changes with any one word of the memory.
uint64_t checksum(const char* data, int64_t bytes, Threads);

// The blocks of data that the linear layers and their kernels hand each other.

// Tokens in 8 bits. An item is one slice of one token, in the order [slice][plane][token]. A second
// plane holds what rounding left of the first.
struct CodedItems {
  int32_t* words;   // [item][kSliceWords]
  float* steps;     // NaN for an item that is not finite.
  int32_t* starts;  // What cancels the offset of the weights' codes.
  float* squared_norms;
};

struct TokenTile {
  Matrix in;
  int count, planes;
  CodedItems items;
};

// A tile of tokens and some consecutive outputs.
struct LinearBlock {
  const CodedMatrix* weights;
  const TokenTile* tokens;
  int64_t first, last;
  Matrix bias;
  const float* offsets;  // [token]: its product with the centre.
  // [token]: times an output of unit size, the root of its signal.
  const float* signal_gains;
  int64_t* signals;  // [token]: is added to. Integers, so that the order changes no bit.
  Matrix out;        // Of the tile's first token, from output 0.
};

// An output whose noise is at the limit has this signal, and none counts for more than the second.
// So a few loud outputs cannot hide the noise on the others.
constexpr int kSignalAtTheLimit = 256, kMostSignal = 9 * kSignalAtTheLimit;

constexpr int kFloatChunk = 128;  // The most outputs of multiply_floats.

struct LinearKernel {
  void (*encode_band)(const Matrix& weights, const CodedMatrix&, int64_t band, float stretch,
                      float* noise);
  void (*decode_rows)(const CodedMatrix&, const int64_t* rows, int count, const Matrix& out);
  void (*pack)(const CodedMatrix&, const TokenTile&);
  void (*multiply)(const LinearBlock&);
  // Of padded rows of floats with some rows of the float weights. Writes [token][kFloatChunk].
  void (*multiply_floats)(const float* tokens, int count, const Matrix& weights, int inputs,
                          int outputs, float* out);
  float (*dot)(const float* a, const float* b, int padded_width);
  // From floats that are padded to whole vectors, to a dense row of any float type.
  void (*write_row)(const float* values, int width, const Matrix& row);
};

}  // namespace attn8
