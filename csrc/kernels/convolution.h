// The products of a convolution: a linear layer for each tap, on packed pixels where they lie.
//
// Each pixel and each tap's row has its own step, so a tap's integer sums are added up as floats.
#pragma once

#include "kernels/linear.h"

namespace attn8 {
namespace {

// Scales the sums of one pixel, and adds them to each of its targets.
template <int kVectors>
[[gnu::always_inline]] inline void add_to_targets(float* totals, const TapPixel& read, int targets,
                                                  float step, const float* steps, auto sums_of) {
  Floats values[kVectors];
  unrolled<kVectors>([&](auto v) __attribute__((always_inline)) {
    values[v] = to_floats(sums_of(v)) * load(steps + v * kLanes);
  });
  for (int target = 0; target < targets; ++target) {
    float* const to = totals + read.targets[target] * kPanel;
    unrolled<kVectors>([&](auto v) __attribute__((always_inline)) {
      store(to + v * kLanes, load(to + v * kLanes) + values[v] * step);
    });
  }
}

template <class C, int kVectors, int kTargets>
[[gnu::noinline]] void multiply_pixels(const PatchBlock& block, const ProductTile& given,
                                       const TapPixel* reads, const float* steps) {
  using Sums = typename C::Sums;
  ProductTile tile = given;
  Sums sums[kTileRows][kVectors];
  Ints totals[kTileRows][kVectors], unused[kVectors];
  const int32_t* words[kTileRows];
  const TokenRun* runs[kTileRows];
  const auto each = [&](auto body) __attribute__((always_inline)) {
    unrolled<kTileRows * kVectors>(
        [&](auto i) __attribute__((always_inline)) { body(i / kVectors, i % kVectors); });
  };
  unrolled<kTileRows>([&](auto r) __attribute__((always_inline)) {
    const int64_t slices = int64_t{reads[r].slot} * tile.slices;
    words[r] = block.pixels.words + slices * kSliceWords;
    runs[r] = block.pixels.runs + slices * kSliceRuns;
  });
  each([&](int r, int v) { totals[r][v] = splat(block.pixels.starts[reads[r].slot]); });
  const auto add = [&](auto& to, uint64_t word) __attribute__((always_inline)) {
    add_words<C, false, 8>(to, tile, word, [&](int r) { return words[r] + word; }, unused);
  };
  uint64_t word = 0;
  do {
    if constexpr (kHasRuns<C>) {
      const uint64_t run = word / kRunWords;
      each([&](int r, int v) { sums[r][v] = Sums(splat(runs[r][run].start)); });
      add(sums, word), add(sums, word + 4);
      each([&](int r, int v) {
        totals[r][v] += C::widened(sums[r][v], splat(runs[r][run].factor));
      });
      word += kRunWords;
    } else {
      add(totals, word);
      word += 4;
    }
  } while (word < uint64_t(tile.slices) * kSliceWords);
  float* const to = block.totals;
  const float* const pixel_steps = block.pixels.steps;
  unrolled<kTileRows>([&](auto r) __attribute__((always_inline)) {
    add_to_targets<kVectors>(to, reads[r], kTargets, pixel_steps[reads[r].slot], steps,
                             [&](int v) { return totals[r][v]; });
  });
}

// A matrix unit loads rows that lie evenly, so a group's words are gathered for it.
template <class C>
void multiply_gathered(const PatchBlock& block, ProductTile tile, const TapPixel* reads,
                       const float* steps) {
  constexpr int kGroup = C::kLinearGroup;
  int32_t* const words = block.work + kGroup * kPanel;
  for (int r = 0; r < kGroup; ++r) {
    const int32_t* const own =
        block.pixels.words + int64_t{reads[r].slot} * tile.slices * kSliceWords;
    for (int slice = 0; slice < tile.slices; ++slice)
      std::memcpy(words + (slice * kGroup + r) * kSliceWords, own + slice * kSliceWords, kSlice);
  }
  tile.words = words, tile.sums = block.work, tile.is_first = true;
  C::template multiply_group<false>(tile, kGroup);
  for (int r = 0; r < kGroup; ++r) {
    add_to_targets<kPanelVectors>(block.totals, reads[r], block.targets,
                                  block.pixels.steps[reads[r].slot], steps, [&](int v) {
                                    return Ints(Words(load(tile.sums + r * kPanel + v * kLanes)) +
                                                block.pixels.starts[reads[r].slot]);
                                  });
  }
}

// Writes these pixels of a panel, and starts their totals for the next.
inline void finish_pixels(const PatchBlock& block, int first, int pixel, int end) {
  const int outputs = std::min(kPanel, block.last - first);
  Floats biases[kPanelVectors];
  for (int v = 0; v < kPanelVectors; ++v)
    biases[v] = load(block.bias + first + kPanel + v * kLanes);
  float* totals = block.totals + pixel * kPanel;
  char* const* const outs = block.outs;
  with_float_type(block.dtype, [&]<Dtype kDtype>() __attribute__((always_inline)) {
    for (; pixel < end; ++pixel, totals += kPanel) {
      char* const to = outs[pixel] + first * size_of(kDtype);
      if (outputs < kPanel) write_row(totals, outputs, {to, kDtype});
      unrolled<kPanelVectors>([&](auto v) __attribute__((always_inline)) {
        if (outputs == kPanel)
          encode<kDtype>(to + v * kLanes * size_of(kDtype), load(totals + v * kLanes));
        store(totals + v * kLanes, biases[v]);
      });
    }
  });
}

// The last tap writes each pixel once it is done, so that those stores overlap the products.
template <class C>
void multiply_tap(const PatchBlock& block, int tap, int first, const int32_t* next) {
  constexpr int kGroup = C::kLinearGroup;
  const CodedMatrix& weights = *block.weights;
  const int outputs = std::min(kPanel, block.last - first);
  const int64_t row = weights.outputs / block.taps * tap + first;
  const int band_bytes = 4 * weights.slices * weights.band_slice_words();
  ProductTile tile{};
  tile.slices = weights.slices;
  for (int band = 0; band < kPanelBands; ++band)
    tile.weights[band] = weights.row(row + (band * kBand < outputs ? band * kBand : 0));
  alignas(64) float steps[kPanel];
  for (int c = 0; c < kPanel; c += kLanes)
    store(steps + c, load(weights.steps + row + (c < outputs ? c : 0)));
  const int groups = (block.tap_starts[tap + 1] - block.tap_starts[tap]) / kGroup;
  const int turns = std::max(1, groups / kPanelBands), share = band_bytes / turns;
  const bool is_last = tap + 1 == block.taps;
  tile.ahead_step = ceil_div(4 * kBand * kFewestGroups / kPanelBands, turns);
  int done = 0;
  for (int g = 0; g < groups; ++g) {
    const TapPixel* const reads = block.reads + block.tap_starts[tap] + g * kGroup;
    tile.ahead = reinterpret_cast<uintptr_t>(next) + g % kPanelBands * band_bytes +
                 std::min(g / kPanelBands, turns - 1) * share;
    if constexpr (C::kMatrixUnit) {
      multiply_gathered<C>(block, tile, reads, steps);
    } else if (block.targets > 1) {
      multiply_pixels<C, kPanelVectors, kMostTargets>(block, tile, reads, steps);
    } else if (kPanelBands > 1 && outputs <= kPanel / 2) {
      multiply_pixels<C, kPanelVectors / (kPanelBands > 1 ? 2 : 1), 1>(block, tile, reads, steps);
    } else {
      multiply_pixels<C, kPanelVectors, 1>(block, tile, reads, steps);
    }
    if (is_last && g + 1 < groups) {
      const int end = reads[kGroup].targets[0];
      finish_pixels(block, first, std::exchange(done, end), end);
    }
  }
  if (is_last) finish_pixels(block, first, done, block.count);
}

template <class C>
void multiply_patches(const PatchBlock& block) {
  const int64_t tap_rows = block.weights->outputs / block.taps;
  for (int i = 0; i <= block.count; ++i)
    std::memcpy(block.totals + i * kPanel, block.bias + block.first, kPanel * sizeof(float));
  for (int first = block.first; first < block.last; first += kPanel) {
    const int later = first + kPanel < block.last ? first + kPanel : block.first;
    for (int tap = 0; tap < block.taps; ++tap) {
      const int64_t next = tap + 1 < block.taps ? (tap + 1) * tap_rows + first : later;
      multiply_tap<C>(block, tap, first, block.weights->row(next));
    }
  }
}

}  // namespace
}  // namespace attn8
