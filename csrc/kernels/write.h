// Turns a strip's sums into rows of the caller's output.
#pragma once

#include <algorithm>

#include "kernels/codec.h"

namespace attn8 {
namespace {

constexpr float kLargestFloat16 = 65504;

template <Dtype kDtype>
inline void encode(char* to, Floats x) {
  if constexpr (kDtype == Dtype::kFloat32) {
    std::memcpy(to, &x, sizeof x);
  } else if constexpr (kDtype == Dtype::kFloat16) {
    // Rounding errors must not turn the largest values into infinities.
    const Floats bounded = max(splat(-kLargestFloat16), min(splat(kLargestFloat16), x));
    store_float16(to, abs(x) == kInfinity ? x : bounded);
  } else {
    const Words bits = Words(x);
    store_uint16(to, x != x ? splat(0x7fc0) : Ints((bits + 0x7fff + (bits >> 16 & 1)) >> 16));
  }
}

template <Dtype kDtype>
void write_rows(const RunningRows& rows, const OutputRows output, float* work) {
  constexpr int kSize = size_of(kDtype);
  const int width = rows.width, stride = round_up(width, kRowAlign);
  for (int lane = 0; lane < output.count; lane += kLanes) {
    for (int c = 0; c < width; c += kLanes) {
      transpose(rows.sums + c * kStrip + lane, kStrip, work + c, stride);
    }
    for (int i = lane; i < std::min(output.count, lane + kLanes); ++i) {
      const float* const sums = work + (i - lane) * stride;
      const float sum_factor = output.sum_factor[i], centre_factor = output.centre_factor[i];
      const auto result = [&](int c) {
        return load(sums + c) * sum_factor * load(output.unit + c) +
               load(output.centre + c) * centre_factor;
      };
      char* const to = output.out.at(i);
      int c = 0;
      for (; c + kLanes <= width; c += kLanes) encode<kDtype>(to + c * kSize, result(c));
      if (c < width) {
        char tail[kLanes * kSize];
        encode<kDtype>(tail, result(c));
        std::memcpy(to + c * kSize, tail, (width - c) * kSize);
      }
    }
  }
}

inline void write_output(const RunningRows& rows, const OutputRows& output, float* work) {
  switch (output.out.dtype) {
    case Dtype::kBfloat16: return write_rows<Dtype::kBfloat16>(rows, output, work);
    case Dtype::kFloat16: return write_rows<Dtype::kFloat16>(rows, output, work);
    default: return write_rows<Dtype::kFloat32>(rows, output, work);
  }
}

}  // namespace
}  // namespace attn8
