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
  bool is_head() const { return codes.is_centred; }
  int64_t weights() const { return codes.outputs * codes.inputs; }
};

struct LinearCall {
  const Linear* layer;
  Matrix in, out;
  int64_t widened = 0;  // Receives the number of tokens.
};

// Returns the number of tokens that it has widened.
int64_t run_linear(const Kernel&, const LinearCall&, int64_t tokens, Threads);

// Of one tile. The calls must not depend on each other, since they share each turn of the threads.
void run_linear_tile(const Kernel&, std::span<LinearCall>, int tokens, Threads);

bool suits_own_tiles(Threads, int64_t tokens, int64_t weights);

// Cuts the tokens that pass so many weights into tiles. Either each thread takes tiles of its own,
// which never leave its cache, or the job is given all the threads for one tile after another.
// The job gets a tile's first token and their count.
void run_tiles(Threads, int64_t tokens, int64_t weights, Callback<int64_t, int, Threads> job);

}  // namespace attn8
