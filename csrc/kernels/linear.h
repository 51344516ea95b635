// The products of a linear layer. Outputs lie across the lanes, and a token's words are broadcast.
#pragma once

#include "kernels/products.h"
#include "kernels/slices.h"

namespace attn8 {
namespace {

// One slice of the two vectors of outputs in a strip. Each points at its steps.
struct StripSlice {
  const int32_t *left, *right;
};

template <class C>
[[gnu::always_inline]] inline Ints weight_words(const int32_t* steps, int64_t word) {
  const Ints words = load(steps + (1 + word) * kBand);
  return C::kQueryOffset ? words : words ^ static_cast<int32_t>(0x80808080);
}

// Some instructions pick a word out of a vector, which saves broadcasting it.
template <class C, int kWord>
[[gnu::always_inline]] inline typename C::Sums dot_word(typename C::Sums sums, Ints weights,
                                                        const int32_t* words) {
  if constexpr (requires { C::template dot_lane<0>(sums, weights, weights); }) {
    return C::template dot_lane<kWord>(sums, weights, load(words));
  } else {
    return C::dot(sums, weights, splat(words[kWord]));
  }
}

// Weights come from memory, and the hardware alone does not fetch them far enough ahead.
constexpr int kBandsPerStrip = kStrip > kBand ? 2 : 1;
constexpr int kSlicesAhead = 8 / kBandsPerStrip, kLinesPerSlice = 1 + kSliceWords;

// Bytes from a slice to the one to prefetch. Where a strip spans two bands, each is followed by the
// band after next, so one band is skipped near its end.
inline uintptr_t prefetch_distance(int slice, int slices) {
  const int skipped = slice + kSlicesAhead >= slices ? (kBandsPerStrip - 1) * slices : 0;
  return sizeof(int32_t) * kBandSliceWords * (kSlicesAhead + skipped);
}

[[gnu::always_inline]] inline void prefetch_line(StripSlice weights, uintptr_t distance,
                                                 int64_t line) {
  const auto fetch = [=](const int32_t* slice) {
    const uintptr_t address = reinterpret_cast<uintptr_t>(slice + line * kBand) + distance;
    __builtin_prefetch(reinterpret_cast<const void*>(address));
  };
  fetch(weights.left);
  if constexpr (kBandsPerStrip > 1) fetch(weights.right);
}

// The rows are a parameter pack because GCC keeps an array that a loop indexes in memory.
// Prefetches go between the products, since a burst of them would stall the core.
template <class C, bool kPrefetches, int... kRow>
[[gnu::always_inline]] inline void add_rows(StripSlice weights, uintptr_t distance,
                                            const CodedItems& items, int64_t item, float* sums,
                                            std::integer_sequence<int, kRow...>) {
  using Sums = typename C::Sums;
  // Otherwise the compiler loads all the weights before the loop over rows, and spills them.
  asm volatile("" : "+r"(weights.left), "+r"(weights.right));
  Sums left[] = {Sums(splat(items.starts[item + kRow]))...}, right[] = {left[kRow]...};
  const int32_t* const words = items.words + item * kSliceWords;
  const auto step = [&]<int kWord>(int64_t first) __attribute__((always_inline)) {
    if constexpr (kPrefetches) prefetch_line(weights, distance, first + kWord);
    const Ints left_words = weight_words<C>(weights.left, first + kWord);
    const Ints right_words = weight_words<C>(weights.right, first + kWord);
    ((left[kRow] = dot_word<C, kWord>(left[kRow], left_words, words + kRow * kSliceWords + first),
      right[kRow] =
          dot_word<C, kWord>(right[kRow], right_words, words + kRow * kSliceWords + first)),
     ...);
  };
#pragma GCC unroll kStepsPerLoop
  for (int first = 0; first < kSliceWords; first += 4) {
    step.template operator()<0>(first), step.template operator()<1>(first);
    step.template operator()<2>(first), step.template operator()<3>(first);
  }
  if constexpr (kPrefetches) prefetch_line(weights, distance, kSliceWords);
  const Floats left_steps = as_floats(load(weights.left));
  const Floats right_steps = as_floats(load(weights.right));
  const auto add = [](float* sum, Floats x, Floats steps) { store(sum, load(sum) + x * steps); };
  ((add(sums + kRow * kStrip, C::total(left[kRow]), left_steps * items.steps[item + kRow]),
    add(sums + kRow * kStrip + kLanes, C::total(right[kRow]),
        right_steps * items.steps[item + kRow])),
   ...);
}

// Adds the products to `sums`, which is [token][strip].
template <class C>
[[gnu::noinline]] void multiply_slices(StripSlice weights, int slices, const TokenTile& tile,
                                       float* __restrict sums) {
  const CodedItems items = tile.items;
  const int count = tile.count, planes = tile.planes;
  int64_t item = 0;
  for (int slice = 0; slice < slices; ++slice) {
    const uintptr_t distance = prefetch_distance(slice, slices);
    for (int plane = 0; plane < planes; ++plane, item += count) {
      if constexpr (C::kMatrixUnit) {
        if (count >= C::kFewestLinearRows) {
          if (plane == 0) {
            for (int line = 0; line < kLinesPerSlice; ++line)
              prefetch_line(weights, distance, line);
          }
          C::add_slice(weights.left, weights.right, items, item, count, sums);
          continue;
        }
      }
      int row = 0;
      const auto rows_of = [&]<int kRows>() __attribute__((always_inline)) {
        constexpr auto rows = std::make_integer_sequence<int, kRows>{};
        if (row == 0 && plane == 0 && kRows <= count) {
          add_rows<C, true>(weights, distance, items, item, sums, rows);
          row = kRows;
        }
        for (; row + kRows <= count; row += kRows) {
          add_rows<C, false>(weights, distance, items, item + row, sums + row * kStrip, rows);
        }
      };
      rows_of.template operator()<C::kTileRows>();
      if constexpr (C::kTileRows > 4) rows_of.template operator()<4>();
      rows_of.template operator()<2>(), rows_of.template operator()<1>();
    }
    weights.left += kBandSliceWords, weights.right += kBandSliceWords;
  }
}

template <class C, Dtype kDtype>
void multiply_linear_to(const LinearBlock block) {
  constexpr int kSize = size_of(kDtype);
  // Integer sums of signals are emptied before they can overflow.
  constexpr int kOutputsPerSum = 1 << 16;
  const CodedMatrix& weights = *block.weights;
  const int count = block.tokens->count;
  alignas(64) float sums[kTile * kStrip];
  Ints signals[kTile];
  std::fill_n(signals, count, Ints{});
  for (int64_t first = block.first; first < block.last; first += kStrip) {
    const int outputs = std::min<int64_t>(kStrip, block.last - first);
    const int64_t second = outputs > kLanes ? first + kLanes : first;
    alignas(64) float bias[kMaxStrip] = {};
    if (block.bias) decode_row(block.bias.from(0, first), 0, outputs, bias);
    for (int i = 0; i < count; ++i) {
      __builtin_prefetch(block.out.at(i, first), 1);
      store(sums + i * kStrip, load(bias) + block.offsets[i]);
      store(sums + i * kStrip + kLanes, load(bias + kLanes) + block.offsets[i]);
    }
    multiply_slices<C>({weights.band(first / kBand) + first % kBand,
                        weights.band(second / kBand) + second % kBand},
                       weights.slices, *block.tokens, sums);

    const Floats inverse_sizes[] = {
        load(weights.inverse_sizes + first),
        second > first ? load(weights.inverse_sizes + second) : Floats{}};
    for (int i = 0; i < count; ++i) {
      char tail[kStrip * kSize];
      char* const to = outputs == kStrip ? block.out.at(i, first) : tail;
      for (int v = 0; v < kStripVectors; ++v) {
        const Floats sum = load(sums + i * kStrip + v * kLanes);
        const Floats root = sum * inverse_sizes[v] * block.signal_gains[i];
        signals[i] += round_to_ints(min(root * root, splat(float{kMostSignal})));
        encode<kDtype>(to + v * kLanes * kSize, sum);
      }
      if (outputs < kStrip) std::memcpy(block.out.at(i, first), tail, outputs * kSize);
    }
    if ((first + kStrip) % kOutputsPerSum == 0 || first + kStrip >= block.last) {
      for (int i = 0; i < count; signals[i++] = Ints{}) {
        for (int lane = 0; lane < kLanes; ++lane) block.signals[i] += signals[i][lane];
      }
    }
  }
}

template <class C>
void multiply_linear(const LinearBlock& block) {
  with_float_type(block.out.dtype, [&]<Dtype kDtype>() { multiply_linear_to<C, kDtype>(block); });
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

template <class C>
constexpr LinearKernel linear_kernel() {
  static_assert(C::kMaxTokenNorm <= StoredCodes::kMaxTokenNorm);
  return {encode_band, decode_rows, pack_linear_tokens<C>, multiply_linear<C>, multiply_floats,
          dot_floats,  write_row};
}

}  // namespace
}  // namespace attn8
