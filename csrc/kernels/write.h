// Writes rows of the caller's output, from floats or from a strip's sums.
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

// Calls the body with the dtype as its template argument.
template <class Body>
[[gnu::always_inline]] inline auto with_float_type(Dtype dtype, Body body) {
  switch (dtype) {
    case Dtype::kBfloat16: return body.template operator()<Dtype::kBfloat16>();
    case Dtype::kFloat16: return body.template operator()<Dtype::kFloat16>();
    default: return body.template operator()<Dtype::kFloat32>();
  }
}

inline void write_row(const float* values, int width, const Matrix& row) {
  with_float_type(row.dtype, [&]<Dtype kDtype>() {
    constexpr int kSize = size_of(kDtype);
    int c = 0;
    for (; c + kLanes <= width; c += kLanes) encode<kDtype>(row.data + c * kSize, load(values + c));
    if (c == width) return;
    char tail[kLanes * kSize];
    encode<kDtype>(tail, load(values + c));
    std::memcpy(row.data + c * kSize, tail, (width - c) * kSize);
  });
}

template <Dtype kDtype>
void write_rows(const RunningRows& rows, const OutputRows output, float* work) {
  constexpr int kSize = size_of(kDtype);
  const int width = rows.width;
  for (int lane = 0; lane < output.count; lane += kLanes) {
    // A square that overhangs the output is written to `work` first.
    const int count = std::min(kLanes, output.count - lane);
    const Floats sum_factors = load(output.sum_factor + lane);
    for (int c = 0; c < width; c += kLanes) {
      const bool whole = count == kLanes && c + kLanes <= width;
      char* const to = whole ? output.out.at(lane) + c * kSize : reinterpret_cast<char*>(work);
      const int64_t stride = whole ? output.out.row_stride : sizeof(Floats);
      const float* const sums = rows.sums + c * kStrip + lane;
      const Floats units = load(output.unit + c), centres = load(output.centre + c);
      transpose([&](int i) { return load(sums + i * kStrip) * sum_factors; },
                [&](int i, Floats x) {
                  encode<kDtype>(to + i * stride,
                                 x * units + centres * output.centre_factor[lane + i]);
                });
      for (int i = 0; !whole && i < count; ++i) {
        std::memcpy(output.out.at(lane + i) + c * kSize, to + i * stride,
                    std::min(kLanes, width - c) * kSize);
      }
    }
  }
}

inline void write_output(const RunningRows& rows, const OutputRows& output, float* work) {
  with_float_type(output.out.dtype,
                  [&]<Dtype kDtype>() { write_rows<kDtype>(rows, output, work); });
}

}  // namespace
}  // namespace attn8
