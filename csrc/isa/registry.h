// The instruction sets of isa/sets.cmake, as this build and this CPU have them.
#pragma once

#include <span>
#include <string>

#include "core/kernel.h"

namespace attn8 {

struct InstructionSet {
  const char* name;
  const Kernel* kernel;  // Null if the toolchain could not build it.
  bool cpu_has_it;

  bool runnable() const { return kernel && cpu_has_it; }
};

// Those of this architecture, slowest first.
std::span<const InstructionSet> instruction_sets();

// Throws std::invalid_argument unless the kernel is built and this CPU can run it.
const Kernel& find_kernel(const std::string& name);

}  // namespace attn8
