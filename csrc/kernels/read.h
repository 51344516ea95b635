// Reads the caller's rows as floats: any dtype and stride, descaled, with rotary embedding.
#pragma once

#include <algorithm>

#include "core/tiles.h"
#include "simd/math.h"

namespace attn8 {
namespace {

template <Dtype kDtype>
inline Floats decode(const char* from) {
  if constexpr (kDtype == Dtype::kFloat32) {
    return load_as<Floats>(from);
  } else if constexpr (kDtype == Dtype::kBfloat16) {
    return Floats(Words(load_uint16(from)) << 16);
  } else if constexpr (kDtype == Dtype::kFloat16) {
    return load_float16(from);
  } else {
    const Ints bits = load_uint8(from), magnitude = bits & 127;
    if constexpr (kDtype == Dtype::kE4m3fn) {
      return magnitude == 127 ? splat(kNaN) : with_sign<7>(decode_magnitude<3, 7>(magnitude), bits);
    } else if constexpr (kDtype == Dtype::kE4m3fnuz) {
      return bits == 128 ? splat(kNaN) : with_sign<7>(decode_magnitude<3, 8>(magnitude), bits);
    } else if constexpr (kDtype == Dtype::kE5m2) {
      return magnitude >= 124 ? splat(kNaN)
                              : with_sign<7>(decode_magnitude<2, 15>(magnitude), bits);
    } else {
      return to_floats(kDtype == Dtype::kInt8 ? (bits ^ 128) - 128 : bits);
    }
  }
}

// The channels from c on, one by one, and the padding.
template <Dtype kDtype>
[[gnu::noinline]] void gather_row(const char* from, int64_t stride, int c, int width, float* out) {
  constexpr int kSize = size_of(kDtype);
  for (; c < width; c += kLanes) {
    char gathered[kLanes * kSize] = {};
    for (int i = 0; i < std::min(kLanes, width - c); ++i) {
      std::memcpy(gathered + i * kSize, from + (c + i) * stride, kSize);
    }
    store(out + c, decode<kDtype>(gathered));
  }
  for (; c % kRowAlign; c += kLanes) store(out + c, Floats{});
}

template <Dtype kDtype>
[[gnu::always_inline]] inline void decode_row(const char* from, int64_t stride, int width,
                                              float* out) {
  constexpr int kSize = size_of(kDtype);
  int c = 0;
  if (stride == kSize) {
    for (; c + kLanes <= width; c += kLanes) store(out + c, decode<kDtype>(from + c * kSize));
  }
  if (c != round_up(width, kRowAlign)) gather_row<kDtype>(from, stride, c, width, out);
}

// Writes `width` floats, then zeros up to a multiple of kRowAlign.
[[gnu::always_inline]] inline void decode_row(const Matrix& matrix, int64_t row, int width,
                                              float* out) {
  const char* const from = matrix.at(row);
  const int64_t stride = matrix.column_stride;
  switch (matrix.dtype) {
    using enum Dtype;
    case kFloat32: return decode_row<kFloat32>(from, stride, width, out);
    case kBfloat16: return decode_row<kBfloat16>(from, stride, width, out);
    case kFloat16: return decode_row<kFloat16>(from, stride, width, out);
    case kE4m3fn: return decode_row<kE4m3fn>(from, stride, width, out);
    case kE4m3fnuz: return decode_row<kE4m3fnuz>(from, stride, width, out);
    case kE5m2: return decode_row<kE5m2>(from, stride, width, out);
    case kInt8: return decode_row<kInt8>(from, stride, width, out);
    case kUint8:
    case kBool: return decode_row<kUint8>(from, stride, width, out);
  }
}

inline void descale_row(const Rows& rows, int64_t token, float* x) {
  const float descale = *rows.descale.floats(rows.block == 1 ? token : token / rows.block),
              zero_point = rows.zero_point;
  const int width = rows.width;
  for (int c = 0; c < width; c += kLanes) store(x + c, (load(x + c) - zero_point) * descale);
  for (int c = width; c % kLanes; ++c) x[c] = 0;
}

inline void rotate_row(const Rows& rows, int64_t token, float* x) {
  const float* const cos = rows.cos.floats(token);
  const float* const sin = rows.sin.floats(token);
  const int half = rows.rotary_width / 2;
  const auto rotate_pair = [&](int a, int b) {
    const float first = x[a], second = x[b];
    x[a] = first * cos[a] - second * sin[a];
    x[b] = second * cos[b] + first * sin[b];
  };
  int c = 0;
  if (rows.interleaved) {
    const Ints even = lanes_of(0x5555);
    for (; c + kLanes <= 2 * half; c += kLanes) {
      const Floats own = load(x + c), partner = shuffle<Neighbour<1>>(own, own);
      store(x + c, own * load(cos + c) + (even ? -partner : partner) * load(sin + c));
    }
    for (; c < 2 * half; c += 2) rotate_pair(c, c + 1);
  } else {
    for (; c + kLanes <= half; c += kLanes) {
      const Floats first = load(x + c), second = load(x + half + c);
      store(x + c, first * load(cos + c) - second * load(sin + c));
      store(x + half + c, second * load(cos + half + c) + first * load(sin + half + c));
    }
    for (; c < half; ++c) rotate_pair(c, half + c);
  }
}

[[gnu::always_inline]] inline void read_row(const Rows& rows, int64_t token, float* out) {
  decode_row(rows.row(token), 0, rows.width, out);
  if (rows.descale) descale_row(rows, token, out);
  if (rows.cos) rotate_row(rows, token, out);
}

constexpr int kFirstCache = 3, kSecondCache = 2;

// The address may lie beyond the data.
template <int kCache = kFirstCache>
[[gnu::always_inline]] inline void prefetch_address(const void* from, uintptr_t bytes_ahead) {
  const uintptr_t address = reinterpret_cast<uintptr_t>(from) + bytes_ahead;
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, kCache);
}

// Heads are often interleaved in memory, which leaves gaps that the hardware prefetcher stops at.
inline void prefetch_row(const Matrix& matrix, int64_t row, int width) {
  const uintptr_t start = reinterpret_cast<uintptr_t>(matrix.data) + row * matrix.row_stride;
  for (int byte = 0; byte < width * size_of(matrix.dtype); byte += 64) {
    __builtin_prefetch(reinterpret_cast<const void*>(start + byte), 0, 2);
  }
}

alignas(64) constexpr float kZeroRow[kMaxWidth] = {};

// kLanes tokens as padded rows of floats. Absent ones are zeros.
struct TokenRows {
  const char* rows[kLanes];

  Floats at(int token, int channel) const { return load_as<Floats>(rows[token] + 4 * channel); }
};

// Reads kLanes tokens, from `offset` within the block, as padded rows. Absent ones are zeros.
inline void read_tokens(const Tokens& tokens, int offset, float* out) {
  const Rows rows = *tokens.rows;
  const int stride = round_up(rows.width, kRowAlign);
  for (int i = offset; i < offset + kLanes; ++i, out += stride) {
    if (tokens.present >> i & 1) {
      prefetch_row(rows.stored, tokens.first + i + 16, rows.width);
      read_row(rows, tokens.first + i, out);
    } else {
      std::memset(out, 0, stride * sizeof(float));
    }
  }
}

// Plain floats are used where they lie. Anything else is decoded into `work`.
[[gnu::always_inline]] inline TokenRows token_rows(const Tokens& tokens, int offset, float* work) {
  const Rows& rows = *tokens.rows;
  const Matrix stored = rows.stored;
  TokenRows found;
  if (stored.dtype != Dtype::kFloat32 || stored.column_stride != 4 || rows.cos ||
      rows.width % kLanes) {
    read_tokens(tokens, offset, work);
    for (int i = 0; i < kLanes; ++i) {
      found.rows[i] = reinterpret_cast<const char*>(work + i * round_up(rows.width, kRowAlign));
    }
    return found;
  }
  const KeyBits present = tokens.present >> offset;
  const int64_t first = tokens.first + offset;
  for (int i = 0; i < kLanes; ++i) {
    found.rows[i] =
        present >> i & 1 ? rows.row(first + i).data : reinterpret_cast<const char*>(kZeroRow);
  }
  return found;
}

// The channels from c on, of the tokens that are read next.
[[gnu::always_inline]] inline void prefetch_tokens(const TokenRows& rows, int64_t row_stride,
                                                   int c) {
  if (c % 16) return;
#pragma GCC unroll 16
  for (int i = 0; i < kLanes; ++i) {
    const uintptr_t ahead = reinterpret_cast<uintptr_t>(rows.rows[i]) + 16 * row_stride + 4 * c;
    __builtin_prefetch(reinterpret_cast<const void*>(ahead), 0, 2);
  }
}

}  // namespace
}  // namespace attn8
