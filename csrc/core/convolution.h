// A convolution on a coded matrix. An output pixel depends on its own patch alone.
#pragma once

#include "core/image.h"
#include "core/kernel.h"

namespace attn8 {

// Of one axis. The padding is that before the image; the output's size says the rest.
struct Window {
  int64_t taps = 1, stride = 1, padding = 0, dilation = 1;
  bool is_doubled = false;  // Whether each of the input's pixels stands for two.
};

struct Convolution {
  CodedMatrix codes;
  Image in, out;
  Matrix bias;
  Window windows[kImageAxes];
  float noise_limit;
  uint8_t* unresolved;  // For each output pixel: whether its predicted error is above the limit.
};

// Returns the number of unresolved pixels. Throws std::invalid_argument unless the parts fit.
int64_t run_convolution(const Kernel&, const Convolution&, Threads);

}  // namespace attn8
