#include "isa/registry.h"

#include <stdexcept>

namespace attn8 {

extern const Kernel kScalarKernel, kAvx2Kernel, kAvx512VnniKernel;

namespace {

#if defined(ATTN8_X86_KERNELS)
// Every CPU with AVX2 and FMA also has F16C, which not every compiler can ask about.
bool has_avx2() { return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"); }

bool has_avx512_vnni() {
  return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
         __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl") &&
         __builtin_cpu_supports("avx512vnni");
}
#endif

}  // namespace

std::span<const InstructionSet> instruction_sets() {
  static const InstructionSet sets[] = {
      {"scalar", &kScalarKernel, true},
#if defined(ATTN8_X86_KERNELS)
      {"avx2", &kAvx2Kernel, has_avx2()},
      {"avx512_vnni", &kAvx512VnniKernel, has_avx512_vnni()},
#endif
  };
  return sets;
}

const Kernel& find_kernel(const std::string& name) {
  for (const InstructionSet& set : instruction_sets()) {
    if (set.name == name && set.runnable) return *set.kernel;
  }
  throw std::invalid_argument("no kernel named '" + name + "' runs on this CPU");
}

}  // namespace attn8
