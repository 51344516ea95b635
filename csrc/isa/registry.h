// The one list of instruction sets. It drives dispatch, tests and benchmarks.
#pragma once

#include <span>
#include <string>

#include "core/kernel.h"

namespace attn8 {

struct InstructionSet {
  const char* name;
  const Kernel* kernel;
  bool runnable;
};

// Those in this build, slowest first.
std::span<const InstructionSet> instruction_sets();

// Throws std::invalid_argument unless the kernel is built and this CPU can run it.
const Kernel& find_kernel(const std::string& name);

}  // namespace attn8
