// A weight matrix in 8 or 4 bits, as it is stored and as every kernel reads it.
#pragma once

#include "core/rotation.h"
#include "core/rows.h"
#include "core/threads.h"
#include "core/tiles.h"

namespace attn8 {

struct Kernel;

struct WeightHeader {
  char magic[8];
#define ATTN8_FIELD(name, type) type name;
#include "spec/weight_format.inc"
};

#define ATTN8_LEVELS(...) constexpr int8_t kLevels[16] = {__VA_ARGS__};
#include "spec/weight_format.inc"

// Refers to the caller's memory.
struct CodedMatrix {
  // Throws std::invalid_argument unless the bytes are one whole matrix.
  CodedMatrix(char* data, int64_t bytes);

  int padded_inputs() const { return slices * kSlice; }
  // Of a padded row, followed by a float for each slice.
  int row_room() const { return padded_inputs() + round_up(slices, kRowAlign); }
  // Its first word. The next is kBand words on.
  int32_t* row(int64_t index) const {
    return codes + index / kBand * slices * band_slice_words() + index % kBand;
  }
  int band_slice_words() const { return kBand * kSliceWords * bits / 8; }

  WeightHeader* header;
  int64_t outputs;
  int inputs, slices, bits;
  bool is_centred;
  Rotation rotation;
#define ATTN8_PART(name, type, ...) type* name;
#include "spec/weight_format.inc"
};

// Fills in all but the form, the gains and the centre. Its steps are `stretch` times the least.
void encode_matrix(const Kernel&, const Matrix& weights, const CodedMatrix&, float stretch,
                   Threads);

// The rows with these indices, or the first `count` if they are null.
void decode_matrix(const Kernel&, const CodedMatrix&, const int64_t* indices, int64_t count,
                   const Matrix& out, Threads);

// This thread's room for one row, and for at least so many floats.
constexpr int kFewestWorkFloats = 4096;
float* thread_work(const CodedMatrix&);

// Changes with any one word of the memory.
uint64_t checksum(const char* data, int64_t bytes, Threads);

}  // namespace attn8
