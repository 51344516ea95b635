#include "isa/registry.h"

#include <stdexcept>

#include "isa/features.h"

namespace attn8 {

extern const Kernel kScalarKernel, kAvx2Kernel, kAvxVnniKernel, kAvx512VnniKernel, kAmxKernel,
    kNeonDotprodKernel, kNeonI8mmKernel;

std::span<const InstructionSet> instruction_sets() {
  static const InstructionSet sets[] = {
      {"scalar", &kScalarKernel, runs_scalar()},
#if defined(__x86_64__)
      {"avx2", &kAvx2Kernel, runs_avx2()},
      {"avx_vnni", &kAvxVnniKernel, runs_avx_vnni()},
      {"avx512_vnni", &kAvx512VnniKernel, runs_avx512_vnni()},
      {"amx", &kAmxKernel, runs_amx()},
#elif defined(__aarch64__)
      {"neon_dotprod", &kNeonDotprodKernel, runs_neon_dotprod()},
      {"neon_i8mm", &kNeonI8mmKernel, runs_neon_i8mm()},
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
