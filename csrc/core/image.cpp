#include "core/image.h"

#include <cmath>

#include "core/buffer.h"
#include "core/kernel.h"

namespace attn8 {
namespace {

constexpr int64_t kFloatsPerJob = 1 << 16;

// Each thread takes the same part of an image as in a convolution, so it is still in its cache.
void run_in_parts(Threads threads, int64_t count, Job job) {
  const int64_t parts = std::min<int64_t>(count, threads.members());
  run_jobs(threads, parts, [&](int64_t part) {
    for (int64_t i = count * part / parts; i < count * (part + 1) / parts; ++i) job(i);
  });
}

}  // namespace

int Image::padded_channels() const { return round_up(channels, kSlice); }

int Image::chunk() const {
  // Planes are read a few cache lines at a time. Otherwise a chunk stays in the first cache.
  return is_planar() ? 64 : std::max(1, 2048 / padded_channels());
}

Matrix Image::run(int64_t pixel, int& count) const {
  int64_t length = 1, stride = 0;
  for (int axis = kWidth; axis > kItem; length *= sizes[axis--]) {
    if (length == 1) stride = strides[axis];
    if (sizes[axis] > 1 && strides[axis] != length * stride) break;
  }
  count = std::min<int64_t>(count, length - pixel % length);
  char* at = data;
  for (int axis = kWidth; axis >= kItem; pixel /= sizes[axis--])
    at += pixel % sizes[axis] * strides[axis];
  return {at, dtype, stride, channel_stride};
}

float* thread_pixels(const Image& image, int chunk, int which) {
  thread_local Buffer<float> rooms[2];
  rooms[which].resize(round_up(chunk, kRowAlign) * int64_t{image.padded_channels()});
  return rooms[which].data();
}

void combine(const Kernel& kernel, const Image& image, const Image* other, Activation activation,
             const Image& out, Threads threads) {
  const int padded = image.padded_channels();
  const int chunk = std::max({image.chunk(), out.chunk(), other ? other->chunk() : 0});
  const int64_t each = round_up(ceil_div(kFloatsPerJob, padded), chunk);
  run_in_parts(threads, ceil_div(image.pixels(), each), [&](int64_t job) {
    float *const rows = thread_pixels(image, chunk), *const more = thread_pixels(image, chunk, 1);
    const int64_t last = std::min(image.pixels(), (job + 1) * each);
    for (int64_t pixel = job * each; pixel < last;) {
      int count = std::min<int64_t>(chunk, last - pixel);
      const int64_t item = pixel / image.item_pixels();
      const Matrix from = image.run(pixel, count), to = out.run(pixel, count);
      if (other) {
        const Matrix added = other->run(pixel, count);
        kernel.image.read(*other, item, added, count, more);
      }
      kernel.image.read(image, item, from, count, rows);
      if (other) kernel.image.add(rows, more, int64_t{count} * padded, activation);
      kernel.image.write(rows, count, out, to);
      pixel += count;
    }
  });
}

void group_moments(const Kernel& kernel, const Image& image, int groups, float epsilon,
                   float* means, float* gains, Threads threads) {
  // Each job sums around its own first pixel, so that a large mean cancels nothing.
  constexpr int64_t kMostPixels = 1024;
  const int padded = image.padded_channels(), chunk = image.chunk(),
            width = image.channels / groups;
  const int64_t pixels = image.item_pixels(), items = image.sizes[kItem];
  const int64_t each =
      std::min<int64_t>(kMostPixels, round_up(ceil_div(kFloatsPerJob, padded), chunk));
  const int64_t parts = ceil_div(pixels, each);
  struct Moments {
    double mean = 0, squares = 0, count = 0;  // The squares are around the mean.
    void add(const Moments& x) {
      const double gap = x.mean - mean, total = count + x.count;
      squares += x.squares + gap * gap * count * x.count / total;
      mean += gap * x.count / total, count = total;
    }
  };
  std::vector<Moments> found(items * parts * groups);
  run_in_parts(threads, items * parts, [&](int64_t job) {
    const int64_t item = job / parts, first = item * pixels + job % parts * each;
    const int64_t last = std::min(first + each, (item + 1) * pixels);
    float *const rows = thread_pixels(image, chunk), *const pivot = thread_pixels(image, 3, 1);
    float *const sums = pivot + padded, *const squares = sums + padded;
    std::fill_n(sums, 2 * padded, 0.0f);
    for (int64_t pixel = first; pixel < last;) {
      int count = std::min<int64_t>(chunk, last - pixel);
      const Matrix from = image.run(pixel, count);
      kernel.image.read(image, item, from, count, rows);
      if (pixel == first) std::copy_n(rows, padded, pivot);
      kernel.image.add_moments(rows, count, padded, pivot, sums);
      pixel += count;
    }
    const double count = last - first, share = 1 / count;
    for (int group = 0; group < groups; ++group) {
      Moments& own = found[job * groups + group] = {.count = count * width};
      const int begin = group * width;
      for (int c = begin; c < begin + width; ++c) own.mean += pivot[c] + sums[c] * share;
      own.mean /= width;
      for (int c = begin; c < begin + width; ++c) {
        const double gap = pivot[c] - own.mean;
        own.squares += squares[c] + gap * (2 * sums[c] + gap * count);
      }
    }
  });
  for (int64_t i = 0; i < items * groups; ++i) {
    Moments all;
    for (int64_t part = 0; part < parts; ++part)
      all.add(found[(i / groups * parts + part) * groups + i % groups]);
    means[i] = all.mean, gains[i] = 1 / std::sqrt(std::max(all.squares, 0.0) / all.count + epsilon);
  }
}

}  // namespace attn8
