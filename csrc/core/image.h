// Images, videos and signals with any strides, and the steps that are applied as they are read.
#pragma once

#include <vector>

#include "core/rows.h"
#include "core/threads.h"

namespace attn8 {

struct Kernel;

enum class Activation { kNone, kRelu, kSilu, kGelu };

// Pixels are numbered in this order, so that a band of rows is one range in every frame.
enum ImageAxis { kItem, kHeight, kDepth, kWidth, kImageAxes };

struct Image {
  int64_t pixels() const { return sizes[kItem] * item_pixels(); }
  int64_t item_pixels() const { return sizes[kHeight] * row_pixels(); }
  int64_t row_pixels() const { return sizes[kDepth] * sizes[kWidth]; }
  // The floats that a kernel takes for a pixel. Those past its channels are zero.
  int padded_channels() const;
  bool is_planar() const { return channel_stride != size_of(dtype); }
  bool has_steps() const { return least_norm || !scales.empty() || activation != Activation{}; }
  // So many are read at once.
  int chunk() const;
  // A row for each pixel from this one on. Lowers the count to those that lie evenly in one item.
  Matrix run(int64_t pixel, int& count) const;

  char* data = nullptr;
  Dtype dtype = Dtype::kFloat32;
  int channels = 0;
  int64_t channel_stride = 0, sizes[kImageAxes] = {}, strides[kImageAxes] = {};  // In bytes.

  // In this order. Unless it is zero, a pixel is divided by the larger of this and its norm.
  float least_norm = 0;
  std::vector<float> scales = {}, shifts = {};  // [item][padded channel], or empty.
  Activation activation = Activation::kNone;
};

// Each works on a run of pixels, which are rows of padded floats.
struct ImageKernel {
  void (*read)(const Image&, int64_t item, const Matrix& pixels, int count, float* rows);
  void (*write)(const float* rows, int count, const Image&, const Matrix& pixels);
  void (*add)(float* rows, const float* others, int64_t floats, Activation);
  // Adds each channel's differences from the pivot, and then their squares, to `sums`.
  void (*add_moments)(const float* rows, int count, int padded, const float* pivot, float* sums);
};

// This thread's room for a chunk of pixels. There are two.
float* thread_pixels(const Image&, int chunk, int which = 0);

// Writes the image, or the activation of its sum with another. `out` may be one of them.
void combine(const Kernel&, const Image&, const Image* other, Activation, const Image& out,
             Threads);

// Writes [item][group]: the mean of each group of channels, and the inverse of its deviation.
void group_moments(const Kernel&, const Image&, int groups, float epsilon, float* means,
                   float* gains, Threads);

}  // namespace attn8
