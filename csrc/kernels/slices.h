// Codes and decodes slices of weights and tokens. Each lane holds one slice, so no step needs a sum
// across lanes, and a single token fills the lanes as well as many do.
#pragma once

#include "core/weights.h"
#include "kernels/pack_tokens.h"
#include "kernels/write.h"

namespace attn8 {
namespace {

// The limits of the narrowest instruction set, so that stored weights suit every one.
struct StoredCodes : Int8 {
  static constexpr int kRunTerms = kSlice;
  static constexpr int kAccumulators = 2;
  static constexpr int kMaxTokenCode = kCodeOffset;
  static constexpr float kMaxTokenNorm = 178;
};

// An instruction that takes signed bytes alone reads the stored ones less 128.
template <class C>
constexpr uint8_t kOffsetAsRead = C::kQueryOffset ? kCodeOffset : kCodeOffset + 128;

// Whole slices of plain floats are used where they lie.
[[gnu::always_inline]] inline const char* slice_of(const Matrix& matrix, int64_t row, int slice,
                                                   int inputs, float* work) {
  const int width = std::min(kSlice, inputs - slice * kSlice);
  const Matrix from = matrix.from(row, slice * kSlice);
  if (width == kSlice && matrix.dtype == Dtype::kFloat32 && matrix.column_stride == 4) {
    return from.data;
  }
  for (int c = width / kLanes * kLanes; c < kSlice; c += kLanes) store(work + c, Floats{});
  decode_row(from, 0, width, work);
  return reinterpret_cast<const char*>(work);
}

// A slice of zeros has a step of zero, and one that is not finite a step of NaN.
template <class C>
[[gnu::always_inline]] inline TokenSteps slice_steps(const Floats* columns, Floats& gain) {
  const auto [step, squared_norm, largest] = choose_steps<C>(columns, kSlice);
  gain = 1.0f / step;
  const Floats own = largest > 0 ? step : Floats{};
  return {squared_norm < kInfinity ? own : splat(kNaN), squared_norm, largest};
}

inline void encode_band(const Matrix& weights, const CodedMatrix& coded, int64_t band,
                        float stretch, float* noise) {
  alignas(64) float work[kLanes * kSlice];
  Floats columns[kSlice];
  for (int lane = 0; lane < kBand; lane += kLanes) {
    const int64_t first = band * kBand + lane;
    Ints is_row{};
    for (int i = 0; i < kLanes; ++i) is_row[i] = -(first + i < coded.outputs);
    int32_t* const start = const_cast<int32_t*>(coded.band(band)) + lane;
    Floats squared_size{};
    for (int slice = 0; slice < coded.slices; ++slice) {
      TokenRows rows;
      for (int i = 0; i < kLanes; ++i) {
        rows.rows[i] = slice_of(weights, std::min(first + i, coded.outputs - 1), slice,
                                coded.inputs, work + i * kSlice);
      }
      for (int c = 0; c < kSlice; c += kLanes) {
        const Floats gains = load(coded.gains + slice * kSlice + c);
        const Floats centre = coded.centre ? load(coded.centre + slice * kSlice + c) : Floats{};
        const Floats inverse = 1.0f / gains;
        transpose([&](int i) { return (rows.at(i, c) - centre) * inverse; },
                  [&](int i, Floats x) { columns[c + i] = is_row ? x : Floats{}; });
      }
      rotate_columns(columns, kSlice);
      Floats gain;
      const auto [least_step, squared_norm, _] = slice_steps<StoredCodes>(columns, gain);
      const Floats step = least_step * stretch;
      gain /= stretch;
      squared_size += squared_norm + step * step;
      int32_t* const to = start + slice * kBandSliceWords;
      store(to, as_ints(step));
      for (int w = 0; w < kSliceWords; ++w) {
        Floats terms[4];
        for (int t = 0; t < 4; ++t) {
          terms[t] = (step > 0 ? columns[4 * w + t] * gain : Floats{}) + float{kCodeOffset};
        }
        store(to + (1 + w) * kBand, Int8::pack_unsigned(terms));
      }
    }
    const Floats inverse_size = squared_size == 0 ? Floats{} : 1.0f / sqrt(squared_size);
    store(coded.inverse_sizes + first, inverse_size);
    for (int slice = 0; slice < coded.slices; ++slice) {
      const int32_t* const from = start + slice * kBandSliceWords;
      Floats squares{};
      for (int c = 0; c < kSlice; ++c) {
        const Floats code =
            to_floats((load(from + (1 + c / 4) * kBand) >> c % 4 * 8 & 255) - kCodeOffset);
        squares += code * code;
      }
      const Floats step = as_floats(load(from)) * inverse_size;
      noise[2 * slice] += sum_of_lanes(squares * step * step);
      noise[2 * slice + 1] += sum_of_lanes(step * step);
    }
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

inline void decode_rows(const CodedMatrix& coded, const int64_t* rows, int count,
                        const Matrix& out) {
  alignas(64) float decoded[kLanes * kSlice];
  Floats columns[kSlice];
  for (int first = 0; first < count; first += kLanes) {
    const int present = std::min(kLanes, count - first);
    const int32_t* starts[kLanes];
    bool are_neighbours = true;
    for (int i = 0; i < kLanes; ++i) {
      const int64_t row = rows[first + std::min(i, present - 1)];
      starts[i] = coded.band(row / kBand) + row % kBand;
      are_neighbours &= starts[i] == starts[0] + i;
    }
    const auto gather = [&](int64_t at) {
      if (are_neighbours) return load(starts[0] + at);
      Ints words;
      for (int i = 0; i < kLanes; ++i) words[i] = starts[i][at];
      return words;
    };
    for (int slice = 0; slice < coded.slices; ++slice) {
      const Floats step = as_floats(gather(slice * kBandSliceWords));
      for (int w = 0; w < kSliceWords; ++w) {
        const Ints words = gather(slice * kBandSliceWords + (1 + w) * kBand);
        for (int t = 0; t < 4; ++t) {
          columns[4 * w + t] = to_floats((words >> 8 * t & 255) - kCodeOffset) * step;
        }
      }
      rotate_columns(columns, kSlice);  // The rotation is its own inverse.
      for (int c = 0; c < kSlice; c += kLanes) {
        const Floats gains = load(coded.gains + slice * kSlice + c);
        const Floats centre = coded.centre ? load(coded.centre + slice * kSlice + c) : Floats{};
        transpose([&](int i) { return columns[c + i]; },
                  [&](int i, Floats x) { store(decoded + i * kSlice + c, x * gains + centre); });
      }
      for (int i = 0; i < present; ++i) {
        write_row(decoded + i * kSlice, std::min(kSlice, coded.inputs - slice * kSlice),
                  out.from(first + i, slice * kSlice));
      }
    }
  }
}

// Rounds the columns, and leaves in them what the rounding has missed if `keeps_rest`.
template <class C>
[[gnu::always_inline]] inline void code_items(Floats* columns, const CodedItems& out, int64_t item,
                                              bool keeps_rest) {
  using Bytes [[gnu::vector_size(sizeof(Ints))]] = uint8_t;
  Floats gain;
  const auto [step, squared_norm, _] = slice_steps<C>(columns, gain);
  store(out.steps + item, step);
  store(out.squared_norms + item, squared_norm);
  const Ints finite = step == step, offsets = Ints(Bytes{} + kOffsetAsRead<C>);
  typename C::Sums start{};
  for (int first = 0; first < kSliceWords; first += kLanes) {
    transpose(
        [&](int i) {
          const Floats* const x = columns + 4 * (first + i);
          const Ints words =
              finite & C::pack_signed({x[0] * gain, x[1] * gain, x[2] * gain, x[3] * gain});
          start = C::dot(start, offsets, Ints(-Bytes(words)));
          return as_floats(words);
        },
        [&](int i, Floats x) { store(out.words + (item + i) * kSliceWords + first, as_ints(x)); });
  }
  store(out.starts + item, Ints(start));
  for (int c = 0; keeps_rest && c < kSlice; ++c) {
    columns[c] -= to_floats(round_to_ints(finite ? columns[c] * gain : Floats{})) * step;
  }
}

// Like a transposition and rotate_columns of the rows get(i, channel), in one pass less.
template <class Get>
[[gnu::always_inline]] inline void rotate_rows(Floats* columns, Get get) {
  constexpr int kRadix = 8, kAtOnce = std::max(kRadix, kLanes);
  for (int first = 0; first < kSlice; first += kAtOnce) {
    Floats x[kAtOnce];
#pragma GCC unroll 2
    for (int c = 0; c < kAtOnce; c += kLanes) {
      transpose([&](int i) { return get(i, first + c); },
                [&](int i, Floats column) { x[c + i] = column; });
    }
#pragma GCC unroll 2
    for (int c = 0; c < kAtOnce; c += kRadix) butterflies<kRadix>(x + c);
#pragma GCC unroll 16
    for (int c = 0; c < kAtOnce; ++c) columns[first + c] = x[c];
  }
  hadamard_pass<kSlice / kRadix, true>(columns, kSlice, kRadix);
}

template <class C>
void pack_linear_tokens(const CodedMatrix& weights, const TokenTile& tile) {
  alignas(64) float work[kLanes * kSlice];
  Floats columns[kSlice];
  const int count = tile.count;
  const int64_t items = int64_t{weights.slices} * count;
  const auto next = [count](int& slice, int& token) {
    if (++token == count) token = 0, ++slice;
  };
  const bool is_plain = tile.in.dtype == Dtype::kFloat32 && tile.in.column_stride == 4;
  int slice = 0, token = 0;
  for (int64_t item = 0; item < items; item += kLanes) {
    const int present = std::min<int64_t>(kLanes, items - item);
    int first_slice = slice, first_token = token;
    if (is_plain && token + kLanes <= count && (slice + 1) * kSlice <= weights.inputs) {
      const Matrix in{tile.in.at(token, slice * kSlice), Dtype::kFloat32, tile.in.row_stride, 4};
      const float* const gains = weights.gains + slice * kSlice;
      const int ahead = (slice + 2) * kSlice <= weights.inputs ? kSlice : 0;
      rotate_rows(columns, [&](int i, int c) {
        prefetch_row(in.from(0, ahead + c), i, 1);
        return load_as<Floats>(in.at(i) + 4 * c) * load(gains + c);
      });
      if ((token += kLanes) == count) token = 0, ++slice;
    } else {
      TokenRows rows, gains;
      for (int i = 0; i < kLanes; ++i) {
        rows.rows[i] = gains.rows[i] = reinterpret_cast<const char*>(kZeroRow);
        if (i >= present) continue;
        rows.rows[i] = slice_of(tile.in, token, slice, weights.inputs, work + i * kSlice);
        gains.rows[i] = reinterpret_cast<const char*>(weights.gains + slice * kSlice);
        if (slice + 1 < weights.slices)
          prefetch_row(tile.in.from(0, (slice + 1) * kSlice), token, kSlice);
        next(slice, token);
      }
      rotate_rows(columns, [&](int i, int c) { return rows.at(i, c) * gains.at(i, c); });
    }
    if (tile.planes == 1) {
      code_items<C>(columns, tile.items, item, false);
      continue;
    }
    alignas(64) int32_t words[2 * kLanes * kSliceWords], starts[2 * kLanes];
    alignas(64) float steps[2 * kLanes], norms[2 * kLanes];
    for (int plane = 0; plane < 2; ++plane) {
      code_items<C>(columns, {words, steps, starts, norms}, plane * kLanes, plane == 0);
    }
    for (int i = 0; i < present; ++i, next(first_slice, first_token)) {
      for (int plane = 0; plane < 2; ++plane) {
        const int64_t to = (int64_t{2} * first_slice + plane) * count + first_token;
        const int from = plane * kLanes + i;
        std::copy_n(words + from * kSliceWords, kSliceWords, tile.items.words + to * kSliceWords);
        tile.items.steps[to] = steps[from], tile.items.starts[to] = starts[from];
        tile.items.squared_norms[to] = norms[from];
      }
    }
  }
}

}  // namespace
}  // namespace attn8
