// Strided views of the caller's memory.
#pragma once

#include <cstdint>

namespace attn8 {

enum class Dtype { kFloat32, kBfloat16, kFloat16, kE4m3fn, kE4m3fnuz, kE5m2, kInt8, kUint8, kBool };

constexpr int size_of(Dtype dtype) {
  if (dtype == Dtype::kFloat32) return 4;
  return dtype == Dtype::kBfloat16 || dtype == Dtype::kFloat16 ? 2 : 1;
}

// Strides are in bytes.
struct Matrix {
  char* data = nullptr;
  Dtype dtype = Dtype::kFloat32;
  int64_t row_stride = 0;
  int64_t column_stride = 0;

  char* at(int64_t row, int64_t column = 0) const {
    return data + row * row_stride + column * column_stride;
  }
  Matrix from(int64_t row, int64_t column = 0) const {
    return {at(row, column), dtype, row_stride, column_stride};
  }
  float* floats(int64_t row) const { return reinterpret_cast<float*>(at(row)); }
  explicit operator bool() const { return data != nullptr; }
};

// One head of Q, K or V, a token to a row, with what turns the stored numbers into its values.
struct Rows {
  Matrix stored = {};
  int width = 0;

  Matrix descale = {};  // One row per block of tokens. Absent for float input.
  int64_t block = 1;
  float zero_point = 0;

  Matrix cos = {}, sin = {};  // One row per token. Absent without rotary embedding.
  int rotary_width = 0;
  bool interleaved = false;

  // Where items of a batch share tokens: the one that holds each, and the bytes between items.
  const int32_t* holders = nullptr;
  int64_t item_stride = 0;

  Matrix row(int64_t token) const {
    Matrix own = stored.from(token);
    if (holders) own.data += holders[token] * item_stride;
    return own;
  }
};

}  // namespace attn8
