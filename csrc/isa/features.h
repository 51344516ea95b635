// Whether this CPU, and the operating system, let a feature run. One that is not here never does.
#pragma once

#include <cstdint>
#include <string_view>

#if defined(__x86_64__)
#include <cpuid.h>
#endif
#if defined(__linux__)
#include <sys/auxv.h>
#include <sys/syscall.h>
#include <unistd.h>
#elif defined(__APPLE__)
#include <sys/sysctl.h>
#endif

namespace attn8 {

#if defined(__x86_64__)
enum Register { kEax, kEbx, kEcx, kEdx };

struct CpuidBit {
  unsigned leaf, subleaf;
  Register where;
  int bit;

  bool is_set() const {
    unsigned x[4] = {};
    __get_cpuid_count(leaf, subleaf, x + kEax, x + kEbx, x + kEcx, x + kEdx);
    return x[where] >> bit & 1;
  }
};

// Bits of XCR0: the registers that the system must save for a feature.
constexpr uint32_t kYmm = 0x6, kZmm = 0xe6, kTiles = 0x60000;

struct Feature {
  std::string_view name;
  CpuidBit bit;
  uint32_t registers;
};

constexpr Feature kFeatures[] = {
    {"fma", {1, 0, kEcx, 12}, kYmm},        {"f16c", {1, 0, kEcx, 29}, kYmm},
    {"avx2", {7, 0, kEbx, 5}, kYmm},        {"avxvnni", {7, 1, kEax, 4}, kYmm},
    {"avx512f", {7, 0, kEbx, 16}, kZmm},    {"avx512dq", {7, 0, kEbx, 17}, kZmm},
    {"avx512bw", {7, 0, kEbx, 30}, kZmm},   {"avx512vl", {7, 0, kEbx, 31}, kZmm},
    {"avx512vnni", {7, 0, kEcx, 11}, kZmm}, {"amx-tile", {7, 0, kEdx, 24}, kTiles},
    {"amx-int8", {7, 0, kEdx, 25}, kTiles},
};

inline bool system_saves(uint32_t registers) {
  constexpr CpuidBit kHasXgetbv{1, 0, kEcx, 27};
  uint32_t low = 0, high = 0;
  if (kHasXgetbv.is_set()) __asm__ volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
  return (low & registers) == registers;
}

inline bool may_use_tiles() {
#if defined(__linux__)
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return false;
#endif
}

inline bool has_feature(std::string_view name) {
  for (const Feature& x : kFeatures) {
    if (x.name != name) continue;
    return x.bit.is_set() && system_saves(x.registers) &&
           (x.registers != kTiles || may_use_tiles());
  }
  return false;
}

#elif defined(__aarch64__) && defined(__APPLE__)
inline bool has_feature(std::string_view name) {
  const auto is_on = [](const char* setting) {
    int present = 0;
    size_t size = sizeof present;
    return sysctlbyname(setting, &present, &size, nullptr, 0) == 0 && present;
  };
  if (name == "dotprod") return is_on("hw.optional.arm.FEAT_DotProd");
  return name == "i8mm" && is_on("hw.optional.arm.FEAT_I8MM");
}

#elif defined(__aarch64__) && defined(__linux__)
inline bool has_feature(std::string_view name) {
  if (name == "dotprod") return getauxval(AT_HWCAP) >> 20 & 1;
  return name == "i8mm" && getauxval(AT_HWCAP2) >> 13 & 1;
}

#else
inline bool has_feature(std::string_view) { return false; }
#endif

}  // namespace attn8
