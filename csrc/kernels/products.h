// The two matrix products of attention, over one register tile.
#pragma once

#include <algorithm>

#include "kernels/codec.h"

namespace attn8 {
namespace {

// Small register tiles need unrolling to hide the loop's own instructions.
constexpr int kStepsPerLoop = Codec::kTileRows < 8 ? 4 : 1;

// Some instructions pick one row's word out of a vector, which saves broadcasting it.
template <class C, int kRow>
[[gnu::always_inline]] inline typename C::Sums dot_row(typename C::Sums sums, Ints words,
                                                       const int32_t* rows) {
  if constexpr (requires { C::template dot_lane<0>(sums, words, words); }) {
    return C::template dot_lane<kRow % kLanes>(sums, words, load(rows + kRow / kLanes * kLanes));
  } else {
    return C::dot(sums, words, splat(rows[kRow]));
  }
}

// The rows are a parameter pack because GCC keeps an array that a loop indexes in memory, even
// once it has unrolled that loop.
template <class C, class Start, class Finish, int... kRow>
[[gnu::always_inline]] inline void multiply_tile(const int32_t* across, const int32_t* end,
                                                 const int32_t* down, int64_t down_stride,
                                                 int first, Start start, Finish finish,
                                                 std::integer_sequence<int, kRow...>) {
  using Sums = typename C::Sums;
  Sums left[] = {Sums(start(first + kRow))...}, right[] = {left[kRow]...};
  down += first;
#pragma GCC unroll kStepsPerLoop
  do {
    const Ints left_words = load(across), right_words = load(across + kLanes);
    ((left[kRow] = dot_row<C, kRow>(left[kRow], left_words, down),
      right[kRow] = dot_row<C, kRow>(right[kRow], right_words, down)),
     ...);
    across += kStrip;
    down += down_stride;
  } while (across != end);
  ((finish(first + kRow, 0, C::total(left[kRow])), finish(first + kRow, 1, C::total(right[kRow]))),
   ...);
}

// For each row, calls finish(row, v, start(row) + sum over w of across[w][v] . down[w][row]).
template <class C, class Start, class Finish>
[[gnu::always_inline]] inline void multiply(const int32_t* across, const int32_t* down,
                                            int64_t down_stride, int rows, int words, Start start,
                                            Finish finish) {
  if constexpr (C::kMatrixUnit) {
    C::multiply(across, down, down_stride, rows, words, start, finish);
  } else {
    const int32_t* const end = across + words * kStrip;
    // Rows are padded to kKeyAlign. A tile that does not divide that is followed by pairs of rows.
    constexpr bool kDivides = kKeyAlign % C::kTileRows == 0;
    int first = 0;
    for (; first + (kDivides ? 1 : C::kTileRows) <= rows; first += C::kTileRows) {
      multiply_tile<C>(across, end, down, down_stride, first, start, finish,
                       std::make_integer_sequence<int, C::kTileRows>{});
    }
    for (; !kDivides && first < rows; first += 2) {
      multiply_tile<C>(across, end, down, down_stride, first, start, finish,
                       std::make_integer_sequence<int, 2>{});
    }
  }
}

// Calls product(fetch), where fetch(row) fetches that row's share of the lines, if there are any.
template <class C, class Product>
[[gnu::always_inline]] inline void while_fetching(const Prefetches* lines, Product product) {
  const auto fetch = [lines](int row) __attribute__((always_inline)) {
    if (row % 2 == 0) __builtin_prefetch((*lines)[row / 2u % lines->size()], 0, 2);
  };
  if constexpr (C::kMatrixUnit) {
    // It comes to the rows only once it has multiplied.
    for (int row = 0; lines && row < kTile; row += 2) fetch(row);
  } else if (lines) {
    return product(fetch);
  }
  product([](int) {});
}

// Gives its sums as integers, so that several runs need only one conversion.
template <class C>
struct IntegerTotals : C {
  static Ints total(typename C::Sums sums) { return C::widened(sums); }
};

template <class C>
void multiply_scores(const CodedTokens& queries, const CodedTokens& keys, int width,
                     const float* key_terms, const float* log2_size, Scores& scores) {
  alignas(64) float bias[kTile];
  for (int j = 0; j < kTile - scores.first; j += kLanes) {
    store(bias + j, load(key_terms + j) + (log2_size ? load(log2_size + j) : Floats{}));
  }
  const Floats query_steps[] = {load(queries.steps), load(queries.steps + kLanes)};
  const float* const key_steps = keys.steps;
  const int words = ceil_div(width, C::kTermsPerWord);
  constexpr int kRunWords = C::kRunTerms / C::kTermsPerWord;
  Floats top[] = {splat(-kInfinity), splat(-kInfinity)};

  const auto run = [&]<class Run>(int first, auto fetch,
                                  auto finish) __attribute__((always_inline)) {
    const int32_t* const starts = keys.starts + first / kRunWords * kTile;
    const auto start = [&](int key) {
      fetch(key);
      return C::kQueryOffset ? splat(starts[key]) : Ints{};
    };
    multiply<Run>(queries.words + first * kStrip, keys.words + first * kTile, kTile, scores.keys,
                  std::min(kRunWords, words - first), start, finish);
  };
  const auto at = [&](int key, int v) { return scores.values + key * kStrip + v * kLanes; };
  const auto scale = [&](int key, int v, Floats product) {
    const Floats score = product * key_steps[key] * query_steps[v] + bias[key];
    store(at(key, v), score);
    top[v] = max(top[v], score);
  };
  if (C::kRunTerms >= kMaxWidth || words <= kRunWords) {
    while_fetching<C>(scores.prefetches, [&](auto fetch) __attribute__((always_inline)) {
      run.template operator()<C>(0, fetch, scale);
    });
  } else if constexpr (C::kRunTerms < kMaxWidth) {
    using Run = IntegerTotals<C>;
    const auto no_fetch = [](int) {};
    const auto keep = [&](int key, int v, Ints sums) { store(at(key, v), as_floats(sums)); };
    const auto so_far = [&](int key, int v, Ints sums) { return as_ints(load(at(key, v))) + sums; };
    while_fetching<C>(scores.prefetches, [&](auto fetch) __attribute__((always_inline)) {
      run.template operator()<Run>(0, fetch, keep);
    });
    int first = kRunWords;
    for (; first + kRunWords < words; first += kRunWords) {
      run.template operator()<Run>(
          first, no_fetch, [&](int key, int v, Ints sums) { keep(key, v, so_far(key, v, sums)); });
    }
    run.template operator()<Run>(first, no_fetch, [&](int key, int v, Ints sums) {
      scale(key, v, to_floats(so_far(key, v, sums)));
    });
  }
  for (int v = 0; v < kStripVectors; ++v) {
    store(scores.top + v * kLanes, top[v]);
    store(scores.level + v * kLanes, top[v] * kLn2);
    store(scores.lift + v * kLanes, Floats{});
  }
}

template <class C>
void accumulate(const Weights& weights, const CodedValues& values, RunningRows& rows) {
  static_assert(C::kRunTerms >= kTile);
  const Floats weight_steps[] = {load(weights.steps), load(weights.steps + kLanes)};
  const float* const value_steps = values.steps;
  float* const sums = rows.sums;
  while_fetching<C>(weights.prefetches, [&](auto fetch) __attribute__((always_inline)) {
    multiply<C>(
        weights.words, values.words, round_up(rows.width, kRowAlign), rows.width,
        weights.keys / C::kTermsPerWord,
        [&](int channel) {
          fetch(channel);
          return Ints{};
        },
        [&](int channel, int v, Floats product) {
          float* const sum = sums + channel * kStrip + v * kLanes;
          store(sum, load(sum) + product * value_steps[channel] * weight_steps[v]);
        });
  });
}

}  // namespace
}  // namespace attn8
