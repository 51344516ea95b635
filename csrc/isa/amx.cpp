// AMX multiplies no 16-bit integers, so the wider precision is AVX-512 VNNI's.
#include "isa/amx_tiles.h"
#include "isa/avx512_vnni.h"

namespace attn8 {
namespace {

struct AmxInt8 : VnniInt8 {
  static constexpr bool kMatrixUnit = true;
  static constexpr int kSide = 16;  // Every tile is this many rows of this many words.
  static constexpr int kWordMultiple = kSide;

  static void claim_registers() {
    alignas(64) uint8_t config[64] = {1};
    for (int tile = 0; tile < 8; ++tile) {
      config[16 + 2 * tile] = 4 * kSide;
      config[48 + tile] = kSide;
    }
    configure_tiles(config);
  }
  static void release_registers() { release_tiles(); }

  // A tile wants each key's words side by side, so every square is transposed where it lies.
  static void reorder(int32_t* packed, int stride, int rows, int words) {
    for (int w = 0; w < words; w += kSide) {
      for (int r = 0; r < rows; r += kSide) {
        float* const square = reinterpret_cast<float*>(packed + w * stride + r);
        transpose(square, stride, square, stride);
      }
    }
  }

  // Tiles 0 to 3 sum two squares of rows by two of queries; 4 and 5 hold rows, 6 and 7 queries.
  template <class Start, class Finish>
  [[gnu::always_inline]] static void multiply(const int32_t* across, const int32_t* down,
                                              int64_t down_stride, int rows, int words, Start start,
                                              Finish finish) {
    // Zeros on this side cancel whatever pads the other.
    alignas(64) int32_t ragged[kSide * kStrip], sums[2 * kSide * kStrip];
    const int whole = words / kSide * kSide;
    if (whole < words) {
      std::memset(ragged, 0, sizeof ragged);
      std::memcpy(ragged, across + whole * kStrip, (words - whole) * kStrip * 4);
    }
    for (int first = 0; first < rows; first += 2 * kSide) {
      const int second = rows - first > kSide ? first + kSide : first;
      zero_tile<0>(), zero_tile<1>(), zero_tile<2>(), zero_tile<3>();
      for (int w = 0; w < words; w += kSide) {
        const int32_t* const queries = w < whole ? across + w * kStrip : ragged;
        load_tile<4>(down + w * down_stride + first, 4 * down_stride);
        load_tile<6>(queries, 4 * kStrip);
        multiply_tiles<0, 4, 6>();
        load_tile<7>(queries + kLanes, 4 * kStrip);
        multiply_tiles<1, 4, 7>();
        load_tile<5>(down + w * down_stride + second, 4 * down_stride);
        multiply_tiles<2, 5, 6>();
        multiply_tiles<3, 5, 7>();
      }
      store_tile<0>(sums, 4 * kStrip);
      store_tile<1>(sums + kLanes, 4 * kStrip);
      store_tile<2>(sums + kSide * kStrip, 4 * kStrip);
      store_tile<3>(sums + kSide * kStrip + kLanes, 4 * kStrip);
      for (int r = 0; r < std::min(2 * kSide, rows - first); ++r) {
        finish(first + r, 0, to_floats(load(sums + r * kStrip) + start(first + r)));
        finish(first + r, 1, to_floats(load(sums + r * kStrip + kLanes) + start(first + r)));
      }
    }
  }

  static constexpr int kLinearGroup = 2 * kSide;

  // Like multiply_tile, for a whole group. Tiles 4 and 5 hold tokens, 6 and 7 weights.
  template <bool kStreams>
  [[gnu::noinline]] static void multiply_group(const ProductTile& tile, int rows) {
    constexpr int kSquare = kSide * kSide, kStride = 4 * kPanel;
    uintptr_t ahead = tile.ahead;
    for (int band = 0; band < kPanelBands; band += 2) {
      int32_t *const upper = tile.sums + band * kBand, *const lower = upper + kSide * kPanel;
      if (tile.is_first) {
        zero_tile<0>(), zero_tile<1>(), zero_tile<2>(), zero_tile<3>();
      } else {
        load_tile<0>(upper, kStride), load_tile<1>(upper + kBand, kStride);
        load_tile<2>(lower, kStride), load_tile<3>(lower + kBand, kStride);
      }
      const int32_t *left = tile.weights[band], *right = tile.weights[band + 1];
      const int32_t* words = tile.words;
      for (int slice = 0; slice < tile.slices; ++slice) {
        load_tile<4>(words, 4 * kSide), load_tile<6>(left, 4 * kSide);
        multiply_tiles<0, 4, 6>();
        load_tile<7>(right, 4 * kSide);
        multiply_tiles<1, 4, 7>();
        if (rows > kSide) {
          load_tile<5>(words + kSquare, 4 * kSide);
          multiply_tiles<2, 5, 6>(), multiply_tiles<3, 5, 7>();
        }
        // Each of the two passes makes half of the prefetches.
        for (int word = 0; word < kSliceWords / 2; ++word, ahead += tile.ahead_step) {
          for (int i = 0; i < (kStreams ? kPanelBands : 1); ++i) {
            prefetch_address<kSecondCache>(kStreams ? tile.weights[i] : nullptr, ahead);
          }
        }
        left += kSquare, right += kSquare, words += 2 * kSquare;
      }
      store_tile<0>(upper, kStride), store_tile<1>(upper + kBand, kStride);
      store_tile<2>(lower, kStride), store_tile<3>(lower + kBand, kStride);
    }
  }
};

}  // namespace

extern constinit const Kernel kernel_amx = assemble<AmxInt8, VnniInt16>();

}  // namespace attn8
