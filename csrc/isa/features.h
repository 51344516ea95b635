// Whether this CPU, and the operating system, let each instruction set run.
#pragma once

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

inline bool runs_scalar() { return true; }

#if defined(__x86_64__)
struct CpuidLeaf7 {
  explicit CpuidLeaf7(unsigned subleaf) { __get_cpuid_count(7, subleaf, &eax, &ebx, &ecx, &edx); }
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
};

// Every CPU with AVX2 and FMA also has F16C, which not every compiler can ask about.
inline bool runs_avx2() { return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"); }
inline bool runs_avx_vnni() { return runs_avx2() && CpuidLeaf7(1).eax >> 4 & 1; }

inline bool runs_avx512_vnni() {
  return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
         __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl") &&
         __builtin_cpu_supports("avx512vnni");
}

inline bool runs_amx() {
#if defined(__linux__)
  constexpr unsigned kTileAndInt8 = 3u << 24;
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  return runs_avx512_vnni() && (CpuidLeaf7(0).edx & kTileAndInt8) == kTileAndInt8 &&
         syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return false;
#endif
}

#elif defined(__aarch64__) && defined(__APPLE__)
inline bool has_feature(const char* name) {
  int present = 0;
  size_t size = sizeof present;
  return sysctlbyname(name, &present, &size, nullptr, 0) == 0 && present;
}

inline bool runs_neon_dotprod() { return has_feature("hw.optional.arm.FEAT_DotProd"); }
inline bool runs_neon_i8mm() { return has_feature("hw.optional.arm.FEAT_I8MM"); }

#elif defined(__aarch64__)
inline bool runs_neon_dotprod() { return getauxval(AT_HWCAP) >> 20 & 1; }
inline bool runs_neon_i8mm() { return runs_neon_dotprod() && getauxval(AT_HWCAP2) >> 13 & 1; }
#endif

}  // namespace attn8
