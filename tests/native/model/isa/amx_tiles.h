// AMX in software, after Intel's Software Developer's Manual. What would fault there aborts here.
#pragma once

#include <cstdint>
#include <cstdlib>
#include <cstring>

namespace attn8 {
namespace {

struct TileRegister {
  int rows = 0, bytes = 0;
  uint8_t data[16][64] = {};
};

thread_local TileRegister tile_registers[8];

inline void fault_unless(bool legal) {
  if (!legal) std::abort();
}

inline TileRegister& configured(int tile) {
  fault_unless(tile_registers[tile].rows > 0 && tile_registers[tile].bytes % 4 == 0);
  return tile_registers[tile];
}

inline void configure_tiles(const void* memory) {
  const uint8_t* const config = static_cast<const uint8_t*>(memory);
  fault_unless(config[0] == 1);
  for (int i = 2; i < 64; ++i) {
    const bool reserved = i < 16 || (i >= 32 && i < 48) || i >= 56;
    fault_unless(!reserved || config[i] == 0);
  }
  for (int tile = 0; tile < 8; ++tile) {
    const int rows = config[48 + tile], bytes = config[16 + 2 * tile] | config[17 + 2 * tile] << 8;
    fault_unless(rows <= 16 && bytes <= 64 && (rows == 0) == (bytes == 0));
    tile_registers[tile] = {rows, bytes};
  }
}

inline void release_tiles() {
  for (TileRegister& tile : tile_registers) tile = {};
}

template <int kTile>
void zero_tile() {
  std::memset(configured(kTile).data, 0, sizeof TileRegister::data);
}

template <int kTile>
void load_tile(const void* from, int64_t stride) {
  zero_tile<kTile>();
  TileRegister& tile = configured(kTile);
  for (int r = 0; r < tile.rows; ++r) {
    std::memcpy(tile.data[r], static_cast<const char*>(from) + r * stride, tile.bytes);
  }
}

template <int kTile>
void store_tile(void* to, int64_t stride) {
  const TileRegister& tile = configured(kTile);
  for (int r = 0; r < tile.rows; ++r) {
    std::memcpy(static_cast<char*>(to) + r * stride, tile.data[r], tile.bytes);
  }
}

// TDPBSUD, which does not saturate.
template <int kSums, int kSigned, int kUnsigned>
void multiply_tiles() {
  static_assert(kSums != kSigned && kSums != kUnsigned && kSigned != kUnsigned);
  TileRegister &sums = configured(kSums), &a = configured(kSigned), &b = configured(kUnsigned);
  fault_unless(sums.rows == a.rows && sums.bytes == b.bytes && a.bytes == 4 * b.rows);
  for (int m = 0; m < sums.rows; ++m) {
    for (int n = 0; n < sums.bytes; n += 4) {
      uint32_t sum;
      std::memcpy(&sum, sums.data[m] + n, 4);
      for (int k = 0; k < a.bytes; ++k) sum += int8_t(a.data[m][k]) * b.data[k / 4][n + k % 4];
      std::memcpy(sums.data[m] + n, &sum, 4);
    }
  }
}

}  // namespace
}  // namespace attn8
