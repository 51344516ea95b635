// Vector primitives that are right on every CPU.
//
// Everything under simd/ and kernels/ is compiled once per instruction set. The unnamed namespace
// keeps the linker from handing one set's copy of a function to another.
#pragma once

namespace attn8 {
namespace {
constexpr int kLanes = 4;
constexpr int kVectorRegisters = 16;
}  // namespace
}  // namespace attn8

#include "simd/plain.h"
