// The products of a linear layer. Outputs lie across the lanes, and a token's words are broadcast.
//
// A panel of outputs stays in the cache while every group of tokens passes it. Their integer sums
// run over the whole row, and are scaled once.
#pragma once

#include "kernels/row_codes.h"
#include "kernels/widened.h"

namespace attn8 {
namespace {

constexpr int kTileRows = 6, kPanelVectors = kVectorRegisters == 32 ? 4 : 2;
constexpr int kPanel = kPanelVectors * kLanes, kPanelBands = ceil_div(kPanel, kBand);
static_assert(kMaxPanel % kPanel == 0);
// A panel of more would not stay in the second cache.
constexpr int kMostSlicesAtOnce = 64;
// The groups share out the fetching of the next weights. From this many on each takes one band;
// fewer stream, and fetch from all the bands at once.
constexpr int kFewestGroups = 4;

// Some slices of a panel and of a group of tokens.
struct ProductTile {
  const int32_t* weights[kPanelBands];
  const int32_t* words;
  const SliceRuns* runs;
  int slices;
  int32_t* sums;  // [row][kPanel]
  bool is_first;  // Or else the sums are added to.
  // Weights come from memory, and the hardware alone does not fetch them far enough ahead.
  // This is the address to prefetch, or where the tile streams, its distance from each band.
  uintptr_t ahead, ahead_step;
  const char* out;  // Where the tile's outputs will go, which is fetched too.
  int64_t out_stride;
};

template <class C>
[[gnu::always_inline]] inline Ints weight_words(const ProductTile& tile, int vector, int64_t word) {
  const int column = vector * kLanes;
  const Ints words = load(tile.weights[column / kBand] + column % kBand + word * kBand);
  return C::kQueryOffset ? words : words ^ kSignBits;
}

// Calls the body for each index as a constant, since GCC keeps in memory an array that a loop
// reads.
template <int kCount, class Body>
[[gnu::always_inline]] inline void unrolled(Body body) {
  [&]<int... kIndex>(std::integer_sequence<int, kIndex...>) __attribute__((always_inline)) {
    (body(std::integral_constant<int, kIndex>{}), ...);
  }(std::make_integer_sequence<int, kCount>{});
}

// Adds the products of four words to the sums.
template <class C, int kRows, bool kStreams>
[[gnu::always_inline]] inline void add_words(typename C::Sums (&sums)[kRows][kPanelVectors],
                                             ProductTile& tile, int64_t first,
                                             const int32_t* words) {
  unrolled<4>([&](auto word) __attribute__((always_inline)) {
    // Prefetches go between the products, since a burst of them would stall the core.
    if constexpr (kStreams) {
      for (const int32_t* band : tile.weights) prefetch_address<kSecondCache>(band, tile.ahead);
      tile.ahead += tile.ahead_step;
    } else if constexpr (word % (kFewestGroups / kPanelBands) == 0) {
      prefetch_address<kSecondCache>(nullptr, tile.ahead);
      tile.ahead += tile.ahead_step;
    }
    // Some instructions pick a word out of a vector, which saves broadcasting it.
    if constexpr (requires { C::template dot_lane<0>(sums[0][0], Ints{}, Ints{}); }) {
      unrolled<kPanelVectors>([&](auto v) __attribute__((always_inline)) {
        const Ints weights = weight_words<C>(tile, v, first + word);
        unrolled<kRows>([&](auto r) __attribute__((always_inline)) {
          sums[r][v] =
              C::template dot_lane<word()>(sums[r][v], weights, load(words + r * kSliceWords));
        });
      });
    } else {
      Ints weights[kPanelVectors];
      unrolled<kPanelVectors>([&](auto v) __attribute__((always_inline)) {
        weights[v] = weight_words<C>(tile, v, first + word);
      });
      unrolled<kRows>([&](auto r) __attribute__((always_inline)) {
        const Ints token = splat(words[r * kSliceWords + word]);
        unrolled<kPanelVectors>([&](auto v) __attribute__((always_inline)) {
          sums[r][v] = C::dot(sums[r][v], weights[v], token);
        });
      });
    }
  });
}

template <class C, int kRows, bool kStreams>
[[gnu::noinline]] void multiply_tile(const ProductTile& given) {
  using Sums = typename C::Sums;
  constexpr int kGroup = C::kLinearGroup;
  ProductTile tile = given;
  Sums sums[kRows][kPanelVectors];
  Ints totals[kRows][kPanelVectors];
  const auto each = [&](auto body) __attribute__((always_inline)) {
    unrolled<kRows * kPanelVectors>(
        [&](auto i) __attribute__((always_inline)) { body(i / kPanelVectors, i % kPanelVectors); });
  };
  each([&](int r, int v) { totals[r][v] = Ints{}; });
  if (!tile.is_first)
    each([&](int r, int v) { totals[r][v] = load(tile.sums + r * kPanel + v * kLanes); });
  uint64_t word = 0;
  do {
    const uint64_t item = word / kSliceWords * kGroup;
    const int32_t* const words = tile.words + item * kSliceWords + word % kSliceWords;
    if (kRows > 1 && word < kRows * kSliceWords) {
      for (int i = 0; i < (kHasRuns<C> ? kRunWords : 4); i += 4) {
        prefetch_address(
            tile.out, word / kSliceWords * tile.out_stride + (word % kSliceWords + i) * kPanel / 4);
      }
    }
    if constexpr (kHasRuns<C>) {
      const SliceRuns* const runs = tile.runs + item;
      const uint64_t run = word % kSliceWords / kRunWords;
      each([&](int r, int v) { sums[r][v] = Sums(splat(runs[r].starts[run])); });
      unrolled<kRunWords / 4>([&](auto i) __attribute__((always_inline)) {
        add_words<C, kRows, kStreams>(sums, tile, word + 4 * i, words + 4 * i);
      });
      each([&](int r, int v) { totals[r][v] += C::widened(sums[r][v], splat(runs[r].factors)); });
    } else {
      add_words<C, kRows, kStreams>(totals, tile, word, words);
    }
  } while ((word += kHasRuns<C> ? kRunWords : 4) < uint64_t(tile.slices) * kSliceWords);
  each([&](int r, int v) { store(tile.sums + r * kPanel + v * kLanes, totals[r][v]); });
}

template <class C, bool kStreams, int kRows = kTileRows>
[[gnu::always_inline]] inline void multiply_rows(const ProductTile& tile, int rows) {
  if constexpr (kRows == kTileRows && C::kMatrixUnit) {
    if (rows > kTileRows) return C::template multiply_group<kStreams>(tile, rows);
  }
  if (rows == kRows) return multiply_tile<C, kRows, kStreams>(tile);
  if constexpr (kRows > 1) multiply_rows<C, kStreams, kRows - 1>(tile, rows);
}

// What turns a panel's sums into outputs.
struct PanelScales {
  Floats steps[kPanelVectors], bias[kPanelVectors];
  int64_t first;
  int outputs;
};

template <Dtype kDtype>
[[gnu::always_inline]] inline void write_group(const LinearBlock& block, const PanelScales panel,
                                               const int32_t* sums, int first_row, int rows) {
  constexpr int kSize = size_of(kDtype);
  const PackedTokens tokens = block.tokens;
  const Matrix out = block.out.from(0, panel.first);
  const auto product = [&](int r, int v) {
    const Words sum = Words(load(sums + r * kPanel + v * kLanes)) + tokens.starts[first_row + r];
    return to_floats(Ints(sum)) * tokens.steps[first_row + r];
  };
  if (tokens.planes == 1 && !block.offsets && panel.outputs == kPanel) {
    for (int r = 0; r < rows; ++r) {
      Floats values[kPanelVectors];
      for (int v = 0; v < kPanelVectors; ++v)
        values[v] = product(r, v) * panel.steps[v] + panel.bias[v];
      for (int v = 0; v < kPanelVectors; ++v)
        encode<kDtype>(out.at(first_row + r) + v * kLanes * kSize, values[v]);
    }
    return;
  }
  for (int r = 0; r < rows; r += tokens.planes) {
    const int token = (first_row + r) / tokens.planes;
    const float offset = block.offsets ? block.offsets[token] : 0;
    alignas(64) float values[kPanel];
    for (int v = 0; v < kPanelVectors; ++v) {
      const Floats sum = tokens.planes == 1 ? product(r, v) : product(r, v) + product(r + 1, v);
      store(values + v * kLanes, sum * panel.steps[v] + (panel.bias[v] + offset));
    }
    write_row(values, panel.outputs, out.from(token));
  }
}

template <class C, Dtype kDtype>
void multiply_panel(const LinearBlock& block, int64_t first) {
  constexpr int kGroup = C::kLinearGroup, kSliceBytes = kSlice * kBand;
  const CodedMatrix& weights = *block.weights;
  const PackedTokens& tokens = block.tokens;
  const int slices = weights.slices, first_row = block.first_token * tokens.planes;
  const int rows = block.last_token * tokens.planes - first_row, groups = ceil_div(rows, kGroup);
  // Past the last output, a panel repeats its first.
  const auto column = [&](int64_t start, int i) {
    return start + i < block.last ? start + i : start;
  };

  PanelScales panel{{}, {}, first, static_cast<int>(std::min<int64_t>(kPanel, block.last - first))};
  alignas(64) float bias[kMaxPanel] = {};
  if (block.bias) decode_row(block.bias.from(0, first), 0, panel.outputs, bias);
  for (int v = 0; v < kPanelVectors; ++v) {
    panel.steps[v] = load(weights.steps + column(first, v * kLanes));
    panel.bias[v] = load(bias + v * kLanes);
  }

  const int depth = ceil_div(slices, ceil_div(slices, kMostSlicesAtOnce));
  for (int slice = 0; slice < slices; slice += depth) {
    ProductTile tile{};
    tile.slices = std::min(depth, slices - slice), tile.is_first = slice == 0;
    const auto band_at = [&](int64_t start, int band, int64_t slice) {
      return weights.row(column(start, band * kBand)) + slice * kSliceWords * kBand;
    };
    for (int band = 0; band < kPanelBands; ++band) tile.weights[band] = band_at(first, band, slice);
    const bool is_last = slice + depth >= slices;
    const int64_t next = is_last && first + kPanel < block.last ? first + kPanel : first;
    const int next_slice = is_last ? (next == first ? slice : 0) : slice + depth;
    const bool streams = groups < kFewestGroups;
    const int turns = streams ? groups : groups / kPanelBands;
    const int64_t share = tile.slices * kSliceBytes / turns;
    tile.ahead_step = ceil_div(4 * kBand * (streams ? 1 : kFewestGroups / kPanelBands), turns);
    for (int g = 0; g < groups; ++g) {
      const int row = first_row + g * kGroup, own = std::min(kGroup, rows - g * kGroup);
      const int64_t item = int64_t{row} * slices + slice * kGroup;
      tile.words = tokens.words + item * kSliceWords;
      tile.runs = tokens.runs + item;
      tile.sums = block.work + (depth < slices ? g * kGroup * kPanel : 0);
      tile.out = block.out.at(row / tokens.planes, first), tile.out_stride = block.out.row_stride;
      if (streams) {
        tile.ahead = 4 * (band_at(next, 0, next_slice) - tile.weights[0]) + g * share;
        multiply_rows<C, true>(tile, own);
      } else {
        tile.ahead = reinterpret_cast<uintptr_t>(band_at(next, g % kPanelBands, next_slice)) +
                     g / kPanelBands % turns * share;
        multiply_rows<C, false>(tile, own);
      }
      if (is_last) write_group<kDtype>(block, panel, tile.sums, row, own);
    }
  }
}

template <class C>
void multiply_linear(const LinearBlock& block) {
  with_float_type(block.out.dtype, [&]<Dtype kDtype>() {
    for (int64_t first = block.first; first < block.last; first += kPanel) {
      multiply_panel<C, kDtype>(block, first);
    }
  });
}

template <class C>
constexpr LinearKernel linear_kernel() {
  static_assert(kTokenAlign % C::kLinearGroup == 0 && C::kLinearGroup % 2 == 0);
  return {C::kLinearGroup,       encode_weight_row,  decode_weight_row,
          pack_linear_tokens<C>, multiply_linear<C>, has_signal,
          multiply_floats,       dot_floats,         write_row};
}

}  // namespace
}  // namespace attn8
