// The working memory of one thread.
#pragma once

#include <algorithm>

#include "core/buffer.h"
#include "core/lookahead.h"
#include "core/problem.h"

namespace attn8 {

struct Scratch {
  void fit(const Problem& problem) {
    sums_per_strip = round_up(problem.value_width(), kRowAlign) * problem.kernel->strip;
    lookahead.clear();
    work.resize(work_floats(std::max(problem.width(), problem.value_width())));
    sums.resize(kMostStripsPerJob * sums_per_strip);
  }

  Scores scores;
  Weights weights[2];
  TileMask mask;
  RunningRows rows[kMostStripsPerJob];
  int sums_per_strip;
  Buffer<float> sums;
  Buffer<float> work;
  Lookahead lookahead;
};

}  // namespace attn8
