// A linear layer, X W^T + b, on a coded matrix. A token's result depends on no other.
#pragma once

#include <span>

#include "core/kernel.h"
#include "core/threads.h"
#include "core/weights.h"

namespace attn8 {

struct Linear {
  CodedMatrix codes;
  Matrix floats;  // The weights that the codes stand for, if they still exist.
  Matrix bias;
  // A token whose predicted relative error is above this, or not a number, is widened: multiplied
  // with the floats, or else coded in two planes.
  float noise_limit;
  bool has_two_planes = false;  // The second holds what rounding left of each token.

  // A vocabulary head takes its highest outputs from the floats.
  bool is_head() const { return codes.centre != nullptr; }
};

struct LinearCall {
  const Linear* layer;
  Matrix in, out;
  int64_t widened = 0;  // Receives the number of tokens.
};

// The calls must not depend on each other. They share one turn of the threads.
void run_linear(const Kernel&, std::span<LinearCall>, int64_t tokens, Threads);

}  // namespace attn8
