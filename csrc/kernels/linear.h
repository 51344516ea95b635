// The products of a linear layer. Outputs lie across the lanes, and a token's words are broadcast.
//
// A panel of outputs stays in the cache while every group of tokens passes it. Their integer sums
// run over the whole row, and are scaled once.
#pragma once

#include "kernels/row_codes.h"

namespace attn8 {
namespace {

constexpr int kTileRows = 6, kPanelVectors = kVectorRegisters == 32 ? 4 : 2;
constexpr int kPanel = kPanelVectors * kLanes, kPanelBands = ceil_div(kPanel, kBand);
static_assert(kMaxPanel % kPanel == 0);
// So few rows look codes of 4 bits up in registers. For more, a panel's are expanded once.
constexpr int kMostRowsOnPairs = kVectorRegisters == 32 ? 5 : 4;
// The groups share out the fetching of the next weights. From this many on each takes one band;
// fewer stream, and fetch from all the bands at once.
constexpr int kFewestGroups = 4;

// Some slices of a panel and of a group of tokens.
struct ProductTile {
  const int32_t* weights[kPanelBands];
  const int32_t* words;
  const TokenRun* runs;
  int slices;
  int32_t* sums;  // [row][kPanel]
  bool is_first;  // Or else the sums are added to.
  // Weights come from memory, and the hardware alone does not fetch them far enough ahead.
  // This is the address to prefetch, or where the tile streams, its distance from each band.
  uintptr_t ahead, ahead_step;
  const char* out;  // Where the tile's outputs will go, which is fetched too.
  int64_t out_stride;
};

// The pairs of codes that precede the tile's.
[[gnu::always_inline]] inline Ints pairs_before(const ProductTile& tile, int column) {
  return tile.is_first ? Ints{} : load(tile.weights[column / kBand] + column % kBand - kBand);
}

// Of a word after the first, which is even. At 4 bits they come in order, and `before` follows.
template <class C, int kBits>
[[gnu::always_inline]] inline Ints weight_words(const ProductTile& tile, int vector, int64_t first,
                                                int word, Ints& before) {
  const int column = vector * kLanes;
  const int32_t* const band = tile.weights[column / kBand] + column % kBand;
  const Ints words = load(band + first * (kBand * kBits / 8) + word * kBits / 8 * kBand);
  if constexpr (kBits == 8) return C::kQueryOffset ? words : words ^ kSignBits;
  return expanded_codes<kOffsetAsRead<C>>(words, word % 2 ? std::exchange(before, words) : before,
                                          word % 2);
}

// Calls the body with each index as a constant, since GCC keeps an array that a loop indexes in
// memory.
template <int kCount, class Body>
[[gnu::always_inline]] inline void unrolled(Body body) {
  [&]<int... kIndex>(std::integer_sequence<int, kIndex...>) __attribute__((always_inline)) {
    (body(std::integral_constant<int, kIndex>{}), ...);
  }(std::make_integer_sequence<int, kCount>{});
}

// Adds the products of four words to the sums. Those of row r are at words_of(r).
template <class C, bool kStreams, int kBits, int kRows, int kVectors>
[[gnu::always_inline]] inline void add_words(typename C::Sums (&sums)[kRows][kVectors],
                                             ProductTile& tile, int64_t first, auto words_of,
                                             Ints* before) {
  unrolled<4>([&](auto word) __attribute__((always_inline)) {
    // Prefetches go between the products, since a burst of them would stall the core.
    if constexpr (kStreams) {
      if constexpr (kBits == 8 || word % 2 == 0) {
        for (const int32_t* band : tile.weights) prefetch_address<kSecondCache>(band, tile.ahead);
        tile.ahead += tile.ahead_step;
      }
    } else if constexpr (word % (kFewestGroups / kPanelBands) == 0) {
      prefetch_address<kSecondCache>(nullptr, tile.ahead);
      tile.ahead += tile.ahead_step;
    }
    // Some instructions pick a word out of a vector, which saves broadcasting it.
    if constexpr (requires { C::template dot_lane<0>(sums[0][0], Ints{}, Ints{}); }) {
      unrolled<kVectors>([&](auto v) __attribute__((always_inline)) {
        const Ints weights = weight_words<C, kBits>(tile, v, first, word, before[v]);
        unrolled<kRows>([&](auto r) __attribute__((always_inline)) {
          sums[r][v] = C::template dot_lane<word()>(sums[r][v], weights, load(words_of(r)));
        });
      });
    } else {
      Ints weights[kVectors];
      unrolled<kVectors>([&](auto v) __attribute__((always_inline)) {
        weights[v] = weight_words<C, kBits>(tile, v, first, word, before[v]);
      });
      unrolled<kRows>([&](auto r) __attribute__((always_inline)) {
        const Ints token = splat(words_of(r)[word]);
        unrolled<kVectors>([&](auto v) __attribute__((always_inline)) {
          sums[r][v] = C::dot(sums[r][v], weights[v], token);
        });
      });
    }
  });
}

template <class C, int kRows, bool kStreams, int kBits = 8>
[[gnu::noinline]] void multiply_tile(const ProductTile& given) {
  using Sums = typename C::Sums;
  constexpr int kGroup = C::kLinearGroup, kWordsPerTurn = kHasRuns<C> ? kRunWords : 4;
  ProductTile tile = given;
  Sums sums[kRows][kPanelVectors];
  Ints totals[kRows][kPanelVectors], before[kPanelVectors];
  if constexpr (kBits == 4)
    unrolled<kPanelVectors>([&](auto v) { before[v] = pairs_before(tile, v * kLanes); });
  const auto each = [&](auto body) __attribute__((always_inline)) {
    unrolled<kRows * kPanelVectors>(
        [&](auto i) __attribute__((always_inline)) { body(i / kPanelVectors, i % kPanelVectors); });
  };
  each([&](int r, int v) { totals[r][v] = Ints{}; });
  if (!tile.is_first)
    each([&](int r, int v) { totals[r][v] = load(tile.sums + r * kPanel + v * kLanes); });
  for (int r = 0; kPanelBands == 1 && r < kRows; ++r)
    prefetch_address(tile.out, r * tile.out_stride);
  const auto rows_at = [](const int32_t* at) {
    return [=](int r) { return at + r * kSliceWords; };
  };
  uint64_t word = 0;
  const int32_t* words = tile.words;
  const TokenRun* runs = tile.runs;
  do {
    // A wide panel's outputs are fetched a row for each slice.
#pragma GCC unroll 4
    for (int i = 0; kPanelBands > 1 && kRows > 1 && i < kWordsPerTurn; i += 4) {
      const uint64_t row = word / kSliceWords % std::bit_ceil(unsigned{kRows});
      prefetch_address(tile.out, row * tile.out_stride + (word % kSliceWords + i) * kPanel / 4);
    }
    if constexpr (kHasRuns<C>) {
      each([&](int r, int v) { sums[r][v] = Sums(splat(runs[r].start)); });
      unrolled<kRunWords / 4>([&](auto i) __attribute__((always_inline)) {
        add_words<C, kStreams, kBits>(sums, tile, word + 4 * i, rows_at(words + 4 * i), before);
      });
      each([&](int r, int v) { totals[r][v] += C::widened(sums[r][v], splat(runs[r].factor)); });
      runs += kGroup;
    } else {
      add_words<C, kStreams, kBits>(totals, tile, word, rows_at(words), before);
    }
    word += kWordsPerTurn;
    words = tile.words + word + (kGroup - 1) * (word / kSliceWords * kSliceWords);
    asm("" : "+r"(words));  // Or else each load gets an index, which costs Intel a slot.
  } while (word < uint64_t(tile.slices) * kSliceWords);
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

template <class C, int kRows = kMostRowsOnPairs>
[[gnu::always_inline]] inline void multiply_pairs(const ProductTile& tile, int rows) {
  if (rows == kRows) return multiply_tile<C, kRows, true, 4>(tile);
  if constexpr (kRows > 1) multiply_pairs<C, kRows - 1>(tile, rows);
}

// Gives the tile its codes of 4 bits as bytes.
inline void expand_tile(ProductTile& tile, int32_t* to) {
  constexpr int kVectors = std::min(kBand, kPanel) / kLanes;
  for (int band = 0; band < kPanelBands; ++band) {
    Ints before[kVectors];
    for (int v = 0; v < kVectors; ++v) before[v] = pairs_before(tile, band * kBand + v * kLanes);
    const int32_t* from = std::exchange(tile.weights[band], to);
    for (int i = 0; i < tile.slices * kSliceWords / 2; ++i, from += kBand, to += 2 * kBand) {
      unrolled<kVectors>([&](auto v) __attribute__((always_inline)) {
        const Ints pairs = load(from + v * kLanes);
        store(to + v * kLanes, expanded_codes(pairs, before[v], 0));
        store(to + kBand + v * kLanes, expanded_codes(pairs, std::exchange(before[v], pairs), 1));
      });
    }
  }
}

// Up to kPanel outputs. Past its last band, it repeats the first.
struct Panel {
  Panel(const LinearBlock& block, int64_t first)
      : first(first), outputs(std::min<int64_t>(kPanel, block.last - first)) {
    for (int band = 0; band < kPanelBands; ++band)
      bands[band] = block.weights->row(at(band * kBand));
  }
  int64_t at(int column) const { return first + (column < outputs ? column : 0); }

  int64_t first;
  int outputs;
  const int32_t* bands[kPanelBands];
};

// Scales a group's sums to outputs. The bias is the panel's.
template <Dtype kDtype, int kPlanes>
[[gnu::always_inline]] inline void write_group(const LinearBlock& block, const Panel& panel,
                                               const float* bias, const int32_t* sums,
                                               int first_row, int rows) {
  const int32_t* const starts = block.tokens.starts + first_row;
  const float* const token_steps = block.tokens.steps + first_row;
  const float* const offsets = block.offsets;
  const int outputs = panel.outputs, first_token = first_row / kPlanes;
  const Matrix out = block.out.from(first_token, panel.first);
  Floats steps[kPanelVectors], biases[kPanelVectors];
  for (int v = 0; v < kPanelVectors; ++v) {
    steps[v] = load(block.weights->steps + panel.at(v * kLanes));
    biases[v] = load(bias + v * kLanes);
  }
  const auto product = [&](int r, int v) {
    return to_floats(Ints(Words(load(sums + r * kPanel + v * kLanes)) + starts[r])) *
           token_steps[r];
  };
  for (int r = 0; r < rows; r += kPlanes) {
    Floats values[kPanelVectors];
    for (int v = 0; v < kPanelVectors; ++v) {
      const Floats sum = kPlanes == 1 ? product(r, v) : product(r, v) + product(r + 1, v);
      values[v] = sum * steps[v] + biases[v];
    }
    for (int v = 0; offsets && v < kPanelVectors; ++v)
      values[v] += offsets[first_token + r / kPlanes];
    char tail[kPanel * size_of(kDtype)];
    char* const to = outputs == kPanel ? out.at(r / kPlanes) : tail;
    for (int v = 0; v < kPanelVectors; ++v)
      encode<kDtype>(to + v * kLanes * size_of(kDtype), values[v]);
    if (outputs < kPanel) std::memcpy(out.at(r / kPlanes), tail, outputs * size_of(kDtype));
  }
}

template <class C, Dtype kDtype, int kPlanes>
void multiply_panels(const LinearBlock block) {
  constexpr int kGroup = C::kLinearGroup;
  const int slices = block.weights->slices, band_slice_words = block.weights->band_slice_words();
  const int depth = ceil_div(slices, ceil_div(slices, kMostSlicesAtOnce));
  const int first_row = block.first_token * kPlanes, last_row = block.last_token * kPlanes;
  const int groups = ceil_div(last_row - first_row, kGroup);
  const bool has_pairs = block.weights->bits == 4;
  const bool expands = has_pairs && last_row - first_row > kMostRowsOnPairs;
  const bool streams = groups < kFewestGroups && !expands;
  const int turns = streams ? groups : std::max(1, groups / kPanelBands);
  const int64_t bytes_per_turn = 4 * depth * band_slice_words / turns;
  ProductTile tile;
  tile.ahead_step =
      ceil_div(4 * kBand * (streams ? 1 : kFewestGroups / kPanelBands), turns << expands);
  tile.out_stride = block.out.row_stride;
  alignas(64) float bias[kMaxPanel] = {};

  for (int64_t first = block.first; first < block.last; first += kPanel) {
    const Panel panel(block, first);
    // With few tokens, these would each be waited for once the products are done.
    for (int c = 0; streams && c < kPanel; c += kBand) {
      prefetch_address(block.weights->steps, 4 * (first + c));
      prefetch_address<kSecondCache>(block.weights->inverse_sizes, 4 * (first + c));
    }
    if (block.bias) decode_row(block.bias.from(0, first), 0, panel.outputs, bias);
    for (int slice = 0; slice < slices; slice += depth) {
      const bool is_last = slice + depth >= slices;
      const Panel next =
          is_last && first + kPanel < block.last ? Panel(block, first + kPanel) : panel;
      const int next_words = is_last ? 0 : (slice + depth) * band_slice_words;
      tile.slices = std::min(depth, slices - slice), tile.is_first = slice == 0;
      for (int i = 0; i < kPanelBands; ++i)
        tile.weights[i] = panel.bands[i] + slice * band_slice_words;
      if (expands) expand_tile(tile, block.expanded);
      for (int row = first_row, g = 0; row < last_row; row += kGroup, ++g) {
        const int rows = std::min(kGroup, last_row - row);
        const int64_t item = int64_t{row} * slices + slice * kGroup;
        tile.words = block.tokens.words + item * kSliceWords;
        tile.runs = block.tokens.runs + item * kSliceRuns;
        tile.sums = block.work + (depth < slices ? g * kGroup * kPanel : 0);
        tile.out = block.out.at(row / kPlanes, first);
        if (streams) {
          tile.ahead = 4 * (next.bands[0] + next_words - tile.weights[0]) + g * bytes_per_turn;
          has_pairs ? multiply_pairs<C>(tile, rows) : multiply_rows<C, true>(tile, rows);
        } else {
          tile.ahead = reinterpret_cast<uintptr_t>(next.bands[g % kPanelBands] + next_words) +
                       std::min(g / kPanelBands, turns - 1) * bytes_per_turn;
          multiply_rows<C, false>(tile, rows);
        }
        if (is_last) write_group<kDtype, kPlanes>(block, panel, bias, tile.sums, row, rows);
      }
    }
  }
}

template <class C>
void multiply_linear(const LinearBlock& block) {
  with_float_type(block.out.dtype, [&]<Dtype kDtype>() {
    if (block.tokens.planes == 1) return multiply_panels<C, kDtype, 1>(block);
    multiply_panels<C, kDtype, 2>(block);
  });
}

}  // namespace
}  // namespace attn8
