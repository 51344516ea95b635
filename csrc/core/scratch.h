// The working memory of one thread.
#pragma once

#include <algorithm>

#include "core/buffer.h"
#include "core/problem.h"

namespace attn8 {

// Strips that share a pass over the keys, so that a long head is read from memory once for them
// all.
constexpr int kStripsPerJob = 8;

struct Scratch {
  explicit Scratch(const Problem& problem)
      : sums_per_strip(round_up(problem.value_width(), kRowAlign) * problem.kernel->strip) {
    work.resize(work_floats(std::max(problem.width(), problem.value_width())));
    sums.resize(kStripsPerJob * sums_per_strip);
  }

  Scores scores;
  Weights weights;
  TileMask mask;
  RunningRows rows[kStripsPerJob];
  int sums_per_strip;
  Buffer<float> sums;
  Buffer<float> work;
};

}  // namespace attn8
