// The AMX instructions. As assembly, since GCC's intrinsics take no template argument as a tile.
#pragma once

#include <cstdint>

namespace attn8 {
namespace {

inline void configure_tiles(const void* config) {
  asm volatile("ldtilecfg (%0)" ::"r"(config) : "memory");
}
inline void release_tiles() { asm volatile("tilerelease"); }

template <int kTile>
inline void zero_tile() {
  asm volatile("tilezero %%tmm%c0" ::"i"(kTile));
}

template <int kTile>
inline void load_tile(const void* from, int64_t stride_bytes) {
  asm volatile("tileloadd (%0,%1,1), %%tmm%c2" ::"r"(from), "r"(stride_bytes), "i"(kTile)
               : "memory");
}

template <int kTile>
inline void store_tile(void* to, int64_t stride_bytes) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,1)" ::"r"(to), "r"(stride_bytes), "i"(kTile)
               : "memory");
}

template <int kSums, int kSigned, int kUnsigned>
inline void multiply_tiles() {
  asm volatile("tdpbsud %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(kSums), "i"(kSigned), "i"(kUnsigned));
}

}  // namespace
}  // namespace attn8
