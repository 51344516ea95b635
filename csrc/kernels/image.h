// Moves runs of pixels between an image and rows of floats, with the steps that it is read through.
#pragma once

#include "core/image.h"
#include "kernels/steps.h"

namespace attn8 {
namespace {

// Calls the body with the activation's function.
template <class Body>
[[gnu::always_inline]] inline void with_activation(Activation activation, Body body) {
  switch (activation) {
    case Activation::kRelu: return body([](Floats x) { return max(Floats{}, x); });
    case Activation::kSilu: return body([](Floats x) { return x * sigmoid(x); });
    case Activation::kGelu:
      return body(
          [](Floats x) { return max(Floats{}, x) - abs(x) * exp2<5>(log2_of_tail(abs(x))); });
    default: return body([](Floats x) { return x; });
  }
}

// Of pixels that lie side by side in each channel. Fills whole squares of `rows`.
inline void read_planes(const Matrix& pixels, int count, int channels, int padded, float* rows) {
  const Matrix planes{pixels.data, pixels.dtype, pixels.column_stride, pixels.row_stride};
  const bool is_plain = pixels.dtype == Dtype::kFloat32 && pixels.row_stride == 4;
  for (int c = 0; c < channels; c += kLanes) {
    for (int first = 0; first < count; first += kLanes) {
      const auto put = [&](int i, Floats x) { store(rows + (first + i) * padded + c, x); };
      const Matrix own = planes.from(c, first);
      for (int i = 0; i < kLanes; ++i) prefetch_address(own.data, (i + kLanes) * own.row_stride);
      if (is_plain && first + kLanes <= count && c + kLanes <= channels) {
        transpose([&](int i) { return load_as<Floats>(own.at(i)); }, put);
      } else {
        alignas(64) float square[kLanes][kRowAlign] = {};
        for (int i = 0; i < std::min(kLanes, channels - c); ++i)
          decode_row(own, i, std::min(kLanes, count - first), square[i]);
        transpose([&](int i) { return load(square[i]); }, put);
      }
    }
  }
}

inline void read_pixels(const Image& image, int64_t item, const Matrix& pixels, int count,
                        float* rows) {
  const int channels = image.channels, padded = round_up(channels, kSlice);
  const int whole = round_up(channels, kLanes);
  const bool is_planar = pixels.column_stride != size_of(pixels.dtype);
  const bool is_plain = !is_planar && pixels.dtype == Dtype::kFloat32 && channels == whole;
  const bool is_scaled = !image.scales.empty();
  const float* const scales = is_scaled ? &image.scales[item * padded] : nullptr;
  const float* const shifts = is_scaled ? &image.shifts[item * padded] : nullptr;
  if (is_planar) read_planes(pixels, count, channels, padded, rows);
  with_activation(image.activation, [&](auto activate) __attribute__((always_inline)) {
    for (int i = 0; i < count; ++i) {
      float* const row = rows + int64_t{i} * padded;
      if (!is_planar && !is_plain) decode_row(pixels, i, channels, row);
      const char* const from = is_plain ? pixels.at(i) : reinterpret_cast<char*>(row);
      const auto at = [&](int c) { return load_as<Floats>(from + 4 * c); };
      float gain = 1;
      if (image.least_norm) {
        const float mean = mean_of(whole, [&](int c) { return at(c) * at(c); });
        gain /= std::max(__builtin_sqrtf(mean * whole), image.least_norm);
      }
      for (int c = 0; c < whole; c += kLanes) {
        prefetch_address(from, 4 * c + 4096);
        const Floats x = at(c) * gain;
        store(row + c, activate(is_scaled ? x * load(scales + c) + load(shifts + c) : x));
      }
      for (int c = whole; c < padded; c += kLanes) store(row + c, Floats{});
    }
  });
}

inline void write_pixels(const float* rows, int count, const Image& image, const Matrix& pixels) {
  const int channels = image.channels, padded = round_up(channels, kSlice);
  if (pixels.column_stride == size_of(pixels.dtype)) {
    for (int i = 0; i < count; ++i) write_row(rows + int64_t{i} * padded, channels, pixels.from(i));
    return;
  }
  for (int c = 0; c < channels; c += kLanes) {
    for (int first = 0; first < count; first += kLanes) {
      alignas(64) float square[kLanes][kLanes];
      transpose([&](int i) { return load(rows + std::min(first + i, count - 1) * padded + c); },
                [&](int i, Floats x) { store(square[i], x); });
      for (int i = 0; i < std::min(kLanes, channels - c); ++i) {
        prefetch_address(pixels.at(first, c + i), kLanes * pixels.column_stride);
        write_row(square[i], std::min(kLanes, count - first), pixels.from(first, c + i));
      }
    }
  }
}

inline void add_pixels(float* rows, const float* others, int64_t floats, Activation activation) {
  with_activation(activation, [&](auto activate) __attribute__((always_inline)) {
    for (int64_t c = 0; c < floats; c += kLanes)
      store(rows + c, activate(load(rows + c) + load(others + c)));
  });
}

inline void add_moments(const float* rows, int count, int padded, const float* pivot, float* sums) {
  for (int c = 0; c < padded; c += kLanes) {
    Floats sum{}, squares{};
    for (int i = 0; i < count; ++i) {
      const Floats x = load(rows + int64_t{i} * padded + c) - load(pivot + c);
      sum += x, squares += x * x;
    }
    store(sums + c, load(sums + c) + sum);
    store(sums + padded + c, load(sums + padded + c) + squares);
  }
}

constexpr ImageKernel kImageKernel = {read_pixels, write_pixels, add_pixels, add_moments};

}  // namespace
}  // namespace attn8
