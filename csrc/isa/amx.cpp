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

  // With fewer tokens, the vector instructions are done before a tile is.
  static constexpr int kFewestLinearRows = 4;

  // Adds one slice of a linear layer to the sums. The weights stay in tiles 6 and 7.
  [[gnu::always_inline]] static void add_slice(const int32_t* left, const int32_t* right,
                                               const CodedItems& items, int64_t item, int rows,
                                               float* sums) {
    alignas(64) int32_t products[kTile * kStrip];
    load_tile<6>(left + kBand, 4 * kBand);
    load_tile<7>(right + kBand, 4 * kBand);
    // Tiles are not renamed, so it takes two squares of tokens to overlap loads and products.
    for (int first = 0; first < rows; first += 2 * kSide) {
      const int second = rows - first > kSide ? first + kSide : first;
      zero_tile<0>(), zero_tile<1>(), zero_tile<2>(), zero_tile<3>();
      load_tile<4>(items.words + (item + first) * kSliceWords, 4 * kSliceWords);
      multiply_tiles<0, 4, 6>();
      multiply_tiles<1, 4, 7>();
      load_tile<5>(items.words + (item + second) * kSliceWords, 4 * kSliceWords);
      multiply_tiles<2, 5, 6>();
      multiply_tiles<3, 5, 7>();
      store_tile<0>(products + first * kStrip, 4 * kStrip);
      store_tile<1>(products + first * kStrip + kLanes, 4 * kStrip);
      store_tile<2>(products + second * kStrip, 4 * kStrip);
      store_tile<3>(products + second * kStrip + kLanes, 4 * kStrip);
    }
    const Floats steps[] = {as_floats(load(left)), as_floats(load(right))};
    for (int at = 0; at < rows * kStrip; at += kLanes) {
      const int64_t own = item + at / kStrip;
      const Floats product = to_floats(load(products + at) + items.starts[own]);
      store(sums + at, load(sums + at) + product * (steps[at / kLanes % 2] * items.steps[own]));
    }
  }
};

}  // namespace

extern constinit const Kernel kernel_amx = assemble<AmxInt8, VnniInt16>();

}  // namespace attn8
