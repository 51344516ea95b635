// Codes and decodes the rows of a linear layer's weights and tokens, each with one step.
//
// Word w of a slice holds its rotated channels w, w + 16, w + 32 and w + 48, so that four vectors
// become one without crossing lanes.
#pragma once

#include "core/linear_kernel.h"
#include "kernels/rotation.h"
#include "kernels/write.h"

namespace attn8 {
namespace {

constexpr float kRunRounding = 2;  // The most that rounding adds to the norm of a run's codes.

// An instruction that takes signed bytes alone reads the stored ones less 128.
template <class C>
constexpr uint8_t kOffsetAsRead = C::kQueryOffset ? kCodeOffset : kCodeOffset - 128;

// Whether the instructions sum pairs of products in 16 bits.
template <class C>
constexpr bool kHasRuns = C::kAccumulators > 1;

// Leaves the sum of each run's lanes, from this distance on, in all of them.
template <int kDistance, class Vector>
[[gnu::always_inline]] inline Vector sum_over_runs(Vector x) {
  if constexpr (kDistance >= std::min(kLanes, kRunWords)) {
    return x;
  } else {
    const Vector other = Vector(shuffle<Neighbour<kDistance>>(Floats(x), Floats(x)));
    return sum_over_runs<2 * kDistance>(x + other);
  }
}

// Of the words from `at` on, lane by lane.
struct WordSizes {
  explicit WordSizes(const float* at) {
    for (int half = 0; half < 2; ++half) {
      const Floats a = load(at + 2 * half * kSliceWords),
                   b = load(at + (2 * half + 1) * kSliceWords);
      squares[half] = a * a + b * b;
      largest = max(largest, max(a * a, b * b));
      largest_pair = max(largest_pair, (a + b) * (a + b));
    }
  }
  Floats squares[2], largest{}, largest_pair{};  // All are squared.
};

// In its largest lane, the square of the least step that keeps a slice's runs within a norm. For
// tokens, the sum of the two codes that meet in one product counts as a code too.
template <int kMostNorm, bool kIsToken>
[[gnu::always_inline]] inline Floats least_squared_steps(const float* slice) {
  constexpr int kWords = std::max(kLanes, kRunWords);
  constexpr float kNorm = kMostNorm - kRunRounding;
  Floats runs{}, codes{};
#pragma GCC unroll 2
  for (int first = 0; first < kSliceWords; first += kWords) {
    Floats low{}, high{};
#pragma GCC unroll 2
    for (int w = first; w < first + kWords; w += kLanes) {
      const WordSizes sizes(slice + w);
      low += sizes.squares[0], high += sizes.squares[1];
      if (kIsToken) codes = max(codes, max(sizes.largest, sizes.largest_pair));
    }
    runs = max(runs, sum_over_runs<2>(shuffle<PairBlocks<1, 0>>(low, high) +
                                      shuffle<PairBlocks<1, 1>>(low, high)));
  }
  return max(runs * (1 / kNorm / kNorm), codes * (1.0f / kMostCode / kMostCode));
}

struct RowSizes {
  // The step is zero for a row of zeros, and NaN for one that is not finite.
  float squared_norm, step;
};

[[gnu::always_inline]] inline RowSizes sizes_of(const float* row, int width) {
  Floats squares[4] = {};
  Ints largest[4] = {};
  for (const float* at = row; at < row + width; at += 4 * kLanes) {
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i) {
      const Floats x = load(at + i * kLanes);
      squares[i] += x * x, largest[i] = max(largest[i], magnitude_bits(x));
    }
  }
  const float squared_norm = sum_of_lanes((squares[0] + squares[1]) + (squares[2] + squares[3]));
  const float most =
      largest_magnitude(as_floats(max(max(largest[0], largest[1]), max(largest[2], largest[3]))));
  // The floor keeps a row that is too small to square within the bounds.
  const float step = most == 0 ? 0 : std::max(most, 1e-15f) * (1.0f / kMostCode);
  return {squared_norm, squared_norm < kInfinity ? step : kNaN};
}

// The codes of the words from `at` on. Only a step above zero has any.
[[gnu::always_inline]] inline Ints code_words(const float* at, Floats gain) {
  return Int8::pack_signed({load(at) * gain, load(at + kSliceWords) * gain,
                            load(at + 2 * kSliceWords) * gain, load(at + 3 * kSliceWords) * gain});
}

// Whole slices of plain floats are used where they lie.
[[gnu::always_inline]] inline const char* padded_row(const Matrix& row, const CodedMatrix& coded,
                                                     float* work) {
  if (coded.inputs % kSlice == 0 && row.dtype == Dtype::kFloat32 && row.column_stride == 4) {
    return row.data;
  }
  decode_row(row, 0, coded.inputs, work);
  std::fill(work + coded.inputs, work + coded.padded_inputs(), 0.0f);
  return reinterpret_cast<const char*>(work);
}

inline void encode_weight_row(const Matrix& weights, const CodedMatrix& coded, int64_t row,
                              float stretch, float* work) {
  const int width = coded.padded_inputs();
  if (row < coded.outputs) {
    const char* const from = padded_row(weights.from(row), coded, work);
    rotate(coded.rotation, width, work, [&](int64_t c) {
      return (load_as<Floats>(from + 4 * c) - load(coded.centre + c)) / load(coded.gains + c);
    });
  } else {
    std::fill_n(work, width, 0.0f);
  }
  const RowSizes sizes = sizes_of(work, width);
  Floats for_runs{};
  for (const float* slice = work; slice < work + width; slice += kSlice) {
    for_runs = max(for_runs, least_squared_steps<kMostRunNorm, false>(slice));
  }
  const float step = stretch * std::max(sizes.step, __builtin_sqrtf(largest_magnitude(for_runs)));
  const Floats gain = splat(1 / step);
  coded.steps[row] = step * coded.rotation.scale;
  coded.inverse_sizes[row] =
      step == 0 ? 0
                : 1 / (__builtin_sqrtf(sizes.squared_norm + step * step) * coded.rotation.scale);
  int32_t* to = coded.row(row);
  for (const float* slice = work; slice < work + width; slice += kSlice) {
    for (int w = 0; w < kSliceWords; w += kLanes) {
      const Ints words = (step > 0 ? code_words(slice + w, gain) : Ints{}) ^ kSignBits;
      for (int i = 0; i < kLanes; ++i, to += kBand) *to = words[i];
    }
  }
}

inline void decode_weight_row(const CodedMatrix& coded, int64_t row, const Matrix& out,
                              float* work) {
  const int width = coded.padded_inputs();
  const int32_t* from = coded.row(row);
  for (float* slice = work; slice < work + width; slice += kSlice) {
    for (int w = 0; w < kSliceWords; w += kLanes, from += kLanes * kBand) {
      Ints words;
      for (int i = 0; i < kLanes; ++i) words[i] = from[i * kBand];
      for (int t = 0; t < 4; ++t) {
        store(slice + t * kSliceWords + w, to_floats((words >> 8 * t & 255) - kCodeOffset));
      }
    }
  }
  rotate(coded.rotation, width, work, [&](int64_t c) { return load(work + c); });
  const float step = coded.steps[row] * coded.rotation.scale;
  for (int c = 0; c < width; c += kLanes) {
    store(work + c, load(work + c) * step * load(coded.gains + c) + load(coded.centre + c));
  }
  write_row(work, coded.inputs, out);
}

// Rounds the rotated token to one row of codes, and returns the mean of its squared steps.
template <class C, bool kKeepsRest>
[[gnu::always_inline]] inline float pack_row(float* x, int slices, float step,
                                             const PackedTokens& out, int row) {
  using Bytes [[gnu::vector_size(sizeof(Ints))]] = uint8_t;
  using Sums = typename C::Sums;
  constexpr int kGroup = C::kLinearGroup;
  const Ints offsets = Ints(Bytes{} + kOffsetAsRead<C>), is_coded = splat(step) > 0;
  const Floats row_gain = splat(1 / step);
  const int64_t first = int64_t{row / kGroup} * slices * kGroup + row % kGroup;
  int32_t* words = out.words + first * kSliceWords;
  SliceRuns* runs = out.runs + first;
  Words total{};
  float squared_factors = 0;
  for (float* slice = x; slice < x + slices * kSlice; slice += kSlice) {
    Floats factor = splat(1.0f), gain = row_gain;
    if constexpr (kHasRuns<C>) {
      const float least = largest_magnitude(least_squared_steps<32767 / kMostRunNorm, true>(slice));
      factor += floor(splat(__builtin_sqrtf(least)) * row_gain), gain /= factor;
      const Words whole = Words(is_coded & round_to_ints(factor));
      runs->factors = (whole | whole << 16)[0], squared_factors += factor[0] * factor[0];
    }
#pragma GCC unroll 4
    for (int w = 0; w < kSliceWords; w += kLanes) {
      const Ints codes = is_coded & code_words(slice + w, gain);
      store(words + w, codes);
      const Sums excess = C::dot(Sums{}, offsets, codes);
      if constexpr (kHasRuns<C>) {
        const Ints starts = Ints(-sum_over_runs<1>(excess));
        for (int i = 0; i < kLanes; i += kRunWords) runs->starts[(w + i) / kRunWords] = starts[i];
      } else {
        total -= Words(excess);
      }
    }
    for (int c = 0; kKeepsRest && step > 0 && c < kSlice; c += kLanes) {
      const Floats own = load(slice + c);
      store(slice + c, own - to_floats(round_to_ints(own * gain)) * (factor * step));
    }
    words += kGroup * kSliceWords, runs += kGroup;
  }
  out.starts[row] = sum_of_lanes(total);
  return step * step * (kHasRuns<C> && step > 0 ? squared_factors / slices : 1);
}

template <class C>
TokenGrain pack_token(const CodedMatrix& weights, const Matrix& in, const PackedTokens& out,
                      int token, float* work) {
  // Slices take whole multiples of a step that is this much finer than their largest needs.
  constexpr float kFiner = kHasRuns<C> ? 32 : 1;
  // With the bound on the weights' runs, this keeps a row's sum of products within 32 bits.
  constexpr float kMostNormTimesRootOfWidth = 0x1p25f;
  const int width = weights.padded_inputs();
  const char* const from = padded_row(in, weights, work);
  const float* const gains = weights.gains;
  const int64_t next = from == in.data ? in.row_stride : 0;
  rotate(weights.rotation, width, work, [=](int64_t c) {
    if (c % kRowAlign == 0) prefetch_address(from + 4 * c, next);
    return load_as<Floats>(from + 4 * c) * load(gains + c);
  });
  const float scale = weights.rotation.scale;
  TokenGrain grain;
  for (int plane = 0; plane < out.planes; ++plane) {
    const RowSizes sizes = sizes_of(work, width);
    float step = sizes.step / kFiner;
    if (kFiner * kMostCode * width > kMostNormTimesRootOfWidth) {
      const float norm = __builtin_sqrtf(sizes.squared_norm);
      step = std::max(step, norm * __builtin_sqrtf(width) / kMostNormTimesRootOfWidth);
    }
    const int row = token * out.planes + plane;
    out.steps[row] = step * scale;
    if (plane == 0) grain.squared_norm = sizes.squared_norm * scale * scale;
    if (plane + 1 < out.planes) {
      pack_row<C, true>(work, weights.slices, step, out, row);
    } else {
      grain.squared_step = pack_row<C, false>(work, weights.slices, step, out, row) * scale * scale;
    }
  }
  return grain;
}

}  // namespace
}  // namespace attn8
