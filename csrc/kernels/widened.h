// Finds the tokens of a linear layer that 8 bits have not resolved, and multiplies them in floats.
#pragma once

#include "core/linear_kernel.h"
#include "kernels/read.h"
#include "kernels/write.h"

namespace attn8 {
namespace {

// A usual token has its signal after a fifth of its outputs, and the rest is never read.
template <Dtype kDtype>
bool has_signal_in(const CodedMatrix& weights, const char* out, float gain) {
  constexpr int kChunk = 6 * kRowAlign, kSize = size_of(kDtype);
  const auto signal = [&](Floats x, int64_t c) {
    const Floats root = x * (load(weights.inverse_sizes + c) * gain);
    return min(splat(kMostSignal), root * root);  // NaN stays, and leaves the token unresolved.
  };
  double lacking = weights.header->live_outputs;
  for (int64_t first = 0; first < weights.outputs && lacking > 0; first += kChunk) {
    Floats sum{};
    if (first + kChunk <= weights.outputs) {
#pragma GCC unroll 6
      for (int c = 0; c < kChunk; c += kLanes)
        sum += signal(decode<kDtype>(out + (first + c) * kSize), first + c);
    } else {
      alignas(64) float rest[kChunk];
      decode_row<kDtype>(out + first * kSize, kSize, weights.outputs - first, rest);
      for (int c = 0; first + c < weights.outputs; c += kLanes)
        sum += signal(load(rest + c), first + c);
    }
    lacking -= sum_of_lanes(sum);
  }
  return lacking <= 0;
}

inline bool has_signal(const CodedMatrix& weights, const Matrix& out, float gain) {
  return with_float_type(
      out.dtype, [&]<Dtype kDtype>() { return has_signal_in<kDtype>(weights, out.data, gain); });
}

inline float dot_floats(const float* a, const float* b, int padded_width) {
  Floats sums[4] = {};
  int c = 0;
  for (; c + 4 * kLanes <= padded_width; c += 4 * kLanes) {
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i) sums[i] += load(a + c + i * kLanes) * load(b + c + i * kLanes);
  }
  for (; c < padded_width; c += kLanes) sums[0] += load(a + c) * load(b + c);
  return sum_of_lanes((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

inline void multiply_floats(const float* tokens, int count, const Matrix& weights, int inputs,
                            int outputs, float* out) {
  constexpr int kDepth = 1024, kRowsAhead = 4;
  alignas(64) float row[kDepth];
  const int64_t stride = round_up(inputs, kRowAlign);
  std::fill_n(out, count * kFloatChunk, 0.0f);
  if (outputs > 1 && weights.row_stride < weights.column_stride) {
    const Matrix columns{weights.data, weights.dtype, weights.column_stride, weights.row_stride};
    for (int c = 0; c < inputs; ++c) {
      decode_row(columns, c, outputs, row);
      for (int i = 0; i < count; ++i) {
        for (int j = 0; j < outputs; j += kLanes) {
          float* const sum = out + i * kFloatChunk + j;
          store(sum, load(sum) + load(row + j) * tokens[i * stride + c]);
        }
      }
    }
    return;
  }
  for (int first = 0; first < inputs; first += kDepth) {
    const int depth = std::min(kDepth, inputs - first);
    for (int j = 0; j < outputs; ++j) {
      const Matrix own = weights.from(j, first);
      const bool is_plain =
          own.dtype == Dtype::kFloat32 && own.column_stride == 4 && depth % kRowAlign == 0;
      if (!is_plain) decode_row(own, 0, depth, row);
      if (j + kRowsAhead < outputs) prefetch_row(own, kRowsAhead, std::min(depth, kSlice));
      for (int i = 0; i < count; ++i) {
        out[i * kFloatChunk + j] +=
            dot_floats(tokens + i * stride + first, is_plain ? own.floats(0) : row,
                       round_up(depth, kRowAlign));
      }
    }
  }
}

}  // namespace
}  // namespace attn8
