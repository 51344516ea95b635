// Codes and decodes the rows of a linear layer's weights and tokens, each with one step.
//
// Word w of a slice holds its rotated channels w, w + 16, w + 32 and w + 48, so that four vectors
// become one without crossing lanes.
#pragma once

#include <array>

#include "core/linear_kernel.h"
#include "kernels/rotation.h"
#include "kernels/write.h"

namespace attn8 {
namespace {

constexpr float kRunRounding = 2;  // The most that rounding adds to the norm of a run's codes.

// An instruction that takes signed bytes alone reads the stored ones less 128.
template <class C>
constexpr uint8_t kOffsetAsRead = C::kQueryOffset ? kCodeOffset : kCodeOffset - 128;

template <int kOffset>
constexpr auto kLevelBytes = [] {
  std::array<uint8_t, 16> bytes;
  for (int i = 0; i < 16; ++i) bytes[i] = kLevels[i] + kOffset;
  return bytes;
}();

// The bytes that the low or the high halves of these stand for, after the pairs before them.
template <int kOffset = kCodeOffset>
[[gnu::always_inline]] inline Ints expanded_codes(Ints pairs, Ints before, int half) {
  using Bytes [[gnu::vector_size(sizeof(Ints))]] = int8_t;
  const Ints indices = Ints(Words(pairs ^ before) >> 4 * half) & 0x0f0f0f0f;
  const Bytes is_inverted = Bytes(half ? Ints(Words(pairs) << 4) : before) < 0;
  return look_up_bytes(&kLevelBytes<kOffset>, indices) ^ Ints(is_inverted);
}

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
  const bool is_halved = coded.bits == 4;
  for (float* slice = work; slice < work + width; slice += kSlice) {
    for (int w = 0; w < kSliceWords; w += kLanes, from += kLanes * kBand >> is_halved) {
      Ints words;
      for (int i = 0; i < kLanes; ++i) words[i] = from[(i >> is_halved) * kBand];
      if (is_halved) {
        Ints before{};
        for (int i = slice == work && w == 0 ? 2 : 0; i < kLanes; ++i)
          before[i] = from[(i / 2 - 1) * kBand];
        words =
            lanes_of(0xaaaa) ? expanded_codes(words, before, 1) : expanded_codes(words, before, 0);
      }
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

// A rotated token that is ready to be rounded.
struct SizedToken {
  float *row, *gains;  // The second has one for each slice, where the instructions have runs.
  float step, gain;
  TokenGrain grain;
};

// Where products are summed in runs, each slice's step is a whole multiple of its row's.
template <class C>
[[gnu::always_inline]] inline void choose_step(SizedToken& token, int slices) {
  constexpr float kFiner = kHasRuns<C> ? 32 : 1;  // Than the row's largest value needs.
  // With the bound on the weights' runs, this keeps a row's sum of products within 32 bits.
  constexpr float kMostNormTimesRootOfWidth = 0x1p25f;
  const int width = slices * kSlice;
  const RowSizes sizes = sizes_of(token.row, width);
  float step = sizes.step / kFiner;
  if (kFiner * kMostCode * width > kMostNormTimesRootOfWidth) {
    const float bound = __builtin_sqrtf(sizes.squared_norm) * __builtin_sqrtf(width);
    step = std::max(step, bound / kMostNormTimesRootOfWidth);
  }
  token.step = step, token.gain = 1 / step, token.grain = {step * step, sizes.squared_norm};
  for (int slice = 0; kHasRuns<C> && slice < slices; ++slice) {
    const float* const own = token.row + slice * kSlice;
    token.gains[slice] = largest_magnitude(least_squared_steps<32767 / kMostRunNorm, true>(own));
  }
}

// Turns each slice's least squared step into its gain.
inline void choose_factors(SizedToken& token, int slices, TokenRun* runs, int stride) {
  Floats squares{};
  for (int first = 0; first < slices; first += kLanes) {
    const Ints is_coded = lanes_of(first_bits(slices - first)) & (splat(token.step) > 0);
    const Floats least = is_coded ? load(token.gains + first) : Floats{};
    const Floats factors = is_coded ? floor(sqrt(least) * token.gain) + 1.0f : Floats{};
    store(token.gains + first, token.gain / factors);
    squares += factors * factors;
    const Words whole = Words(round_to_ints(factors)), both = whole | whole << 16;
    for (int i = 0; i < std::min(kLanes, slices - first) * kSliceRuns; ++i)
      runs[(int64_t{first} * kSliceRuns + i) * stride].factor = both[i / kSliceRuns];
  }
  token.grain.squared_step *= sum_of_lanes(squares) / slices;
}

// Rounds the token to one row of codes.
template <class C, int kGroup, bool kKeepsRest>
[[gnu::always_inline]] inline void pack_row(SizedToken& token, int slices, const PackedTokens& out,
                                            int row) {
  using Bytes [[gnu::vector_size(sizeof(Ints))]] = uint8_t;
  using Sums = typename C::Sums;
  const Ints offsets = Ints(Bytes{} + kOffsetAsRead<C>), is_coded = splat(token.step) > 0;
  const int64_t of_group = int64_t{row / kGroup} * slices * kGroup;
  int32_t* words = out.words + (of_group + row % kGroup) * kSliceWords;
  TokenRun* runs = out.runs + of_group * kSliceRuns + row % kGroup;
  if constexpr (kHasRuns<C>) choose_factors(token, slices, runs, kGroup);
  const float *const gains = token.gains, row_gain = token.gain;
  float* x = token.row;
  Words total{};
  for (int slice = 0; slice < slices; ++slice, x += kSlice) {
    const Floats gain = splat(kHasRuns<C> ? gains[slice] : row_gain);
#pragma GCC unroll 4
    for (int w = 0; w < kSliceWords; w += kLanes) {
      const Ints codes = is_coded & code_words(x + w, gain);
      store(words + w, codes);
      const Sums excess = C::dot(Sums{}, offsets, codes);
      if constexpr (kHasRuns<C>) {
        const Ints starts = Ints(-sum_over_runs<1>(excess));
        for (int i = 0; i < kLanes; i += kRunWords)
          runs[(w + i) / kRunWords * kGroup].start = starts[i];
      } else {
        total -= Words(excess);
      }
    }
    for (int c = 0; kKeepsRest && token.step > 0 && c < kSlice; c += kLanes) {
      const Floats own = load(x + c);
      store(x + c, own - to_floats(round_to_ints(own * gain)) * (1 / gain[0]));
    }
    words += kGroup * kSliceWords, runs += kGroup * kSliceRuns;
  }
  out.starts[row] = kHasRuns<C> ? 0 : sum_of_lanes(total);
}

// A few tokens take each pass together, which hides the wait for their steps.
template <class C, int kGroup = C::kLinearGroup>
void pack_linear_tokens(const CodedMatrix& weights, const Matrix& in, const PackedTokens& out,
                        int first, int last, float* work) {
  constexpr int kMostAtOnce = 8;
  const int width = weights.padded_inputs(), slices = weights.slices, room = weights.row_room();
  const int at_once = std::clamp(kFewestWorkFloats / room, 1, kMostAtOnce);
  const float scale = weights.rotation.scale;
  const float* const gains = weights.gains;
  for (; first < last; first += at_once) {
    const int count = std::min(at_once, last - first);
    SizedToken tokens[kMostAtOnce];
    for (int i = 0; i < count; ++i) {
      tokens[i].row = work + i * room, tokens[i].gains = tokens[i].row + width;
      const char* const from = padded_row(in.from(first + i), weights, tokens[i].row);
      const int64_t ahead = from == in.at(first + i) ? in.row_stride : 0;
      rotate(weights.rotation, width, tokens[i].row, [=](int64_t c) {
        if (c % kRowAlign == 0) prefetch_address(from + 4 * c, ahead);
        return load_as<Floats>(from + 4 * c) * load(gains + c);
      });
    }
    for (int plane = 0; plane < out.planes; ++plane) {
      for (int i = 0; i < count; ++i) choose_step<C>(tokens[i], slices);
      for (int i = 0; i < count; ++i) {
        const int row = (first + i) * out.planes + plane;
        if (plane + 1 < out.planes) pack_row<C, kGroup, true>(tokens[i], slices, out, row);
        if (plane + 1 == out.planes) pack_row<C, kGroup, false>(tokens[i], slices, out, row);
        TokenGrain& grain = out.grains[first + i];
        out.steps[row] = tokens[i].step * scale;
        grain.squared_step = tokens[i].grain.squared_step * scale * scale;
        if (plane == 0) grain.squared_norm = tokens[i].grain.squared_norm * scale * scale;
      }
    }
  }
}

}  // namespace
}  // namespace attn8
