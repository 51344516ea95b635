// The steps between a block's linear layers: norms, activations, gates, residuals and RoPE.
#pragma once

#include "core/steps.h"
#include "kernels/read.h"
#include "kernels/write.h"

namespace attn8 {
namespace {

inline Floats sigmoid(Floats x) { return 1.0f / (1.0f + exp2<5>(min(splat(126.0f), x * -kLog2E))); }

// The log2 of a Gaussian's mass beyond a distance. Fitted so that GELU is off by 7e-7 at most.
inline Floats log2_of_tail(Floats a) {
  const Floats higher = -0.0523881918f + a * (0.00730075428f + a * -0.000502885147f);
  return -1.0f + a * (-1.15107018f + a * (-0.459368105f + a * higher));
}

// Reading may pass the end of a group, since every area has room to spare.
template <class Each>
[[gnu::always_inline]] inline void fill_group(float* out, int width, Each each) {
  int c = 0;
#pragma GCC unroll 2
  for (; c + kLanes <= width; c += kLanes) store(out + c, each(c));
  if (c < width) store(out + c, lanes_of(first_bits(width - c)) ? each(c) : load(out + c));
}

template <class Each>
[[gnu::always_inline]] inline float mean_of(int width, Each each) {
  Floats sums[4] = {};
  int c = 0;
  for (; c + 4 * kLanes <= width; c += 4 * kLanes) {
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i) sums[i] += each(c + i * kLanes);
  }
  for (; c < width; c += kLanes) sums[0] += lanes_of(first_bits(width - c)) ? each(c) : Floats{};
  return sum_of_lanes((sums[0] + sums[1]) + (sums[2] + sums[3])) / width;
}

// In two passes, since the chain of both polynomials is longer than a core can look ahead.
inline void gelu(float* out, const float* in, int width) {
  constexpr int kChunk = 256;
  for (int first = 0; first < width; first += kChunk) {
    const int count = std::min(kChunk, width - first);
    alignas(64) float logs[kChunk];
    for (int c = 0; c < count; c += kLanes)
      store(logs + c, log2_of_tail(abs(load(in + first + c))));
    fill_group(out + first, count, [&](int c) {
      const Floats x = load(in + first + c);
      return max(Floats{}, x) - abs(x) * exp2<5>(load(logs + c));
    });
  }
}

inline void run_group(const Step& step, float* out, const float* a, const float* b) {
  const int width = step.width;
  const auto unary = [&](auto f) __attribute__((always_inline)) {
    fill_group(out, width, [&](int c) { return f(load(a + c)); });
  };
  const auto binary = [&](auto f) __attribute__((always_inline)) {
    const Floats first = splat(*a), second = splat(*b);
    if (!step.a.stride) return fill_group(out, width, [&](int c) { return f(first, load(b + c)); });
    if (!step.b.stride)
      return fill_group(out, width, [&](int c) { return f(load(a + c), second); });
    fill_group(out, width, [&](int c) { return f(load(a + c), load(b + c)); });
  };
  switch (step.op) {
    using enum Op;
    case kFill: return fill_group(out, width, [&](int) { return splat(step.number); });
    case kCopy:
      if (step.a.stride <= 1 && step.out.stride <= 1) return unary([](Floats x) { return x; });
      for (int c = 0; c < width; ++c) out[c * step.out.stride] = a[c * step.a.stride];
      return;
    case kSqrt: return unary([](Floats x) { return sqrt(x); });
    case kRsqrt: return unary([](Floats x) { return 1.0f / sqrt(x); });
    case kTanh: return unary([](Floats x) { return tanh(x); });
    case kSigmoid: return unary([](Floats x) { return sigmoid(x); });
    case kSilu: return unary([](Floats x) { return x * sigmoid(x); });
    case kGelu: return gelu(out, a, width);
    case kGeluTanh:
      return unary([](Floats x) { return x * sigmoid(x * (1.59576912f + 0.07135482f * x * x)); });
    case kRelu: return unary([](Floats x) { return max(Floats{}, x); });
    case kMean: *out = mean_of(width, [&](int c) { return load(a + c); }); return;
    case kNormalize: {
      const float mean = mean_of(width, [&](int c) { return load(a + c); });
      const float variance = mean_of(width, [&](int c) {
        const Floats centred = load(a + c) - mean;
        return centred * centred;
      });
      const float gain = 1 / __builtin_sqrtf(variance + step.number);
      return unary([&](Floats x) { return (x - mean) * gain; });
    }
    case kAdd: return binary([](Floats x, Floats y) { return x + y; });
    case kSub: return binary([](Floats x, Floats y) { return x - y; });
    case kMul: return binary([](Floats x, Floats y) { return x * y; });
    case kDiv: return binary([](Floats x, Floats y) { return x / y; });
    default: return;
  }
}

inline void run_steps(const Step* steps, int count, const StepContext& context) {
  const auto at = [&](const Place& place) { return context.areas[place.area] + place.offset; };
  for (const Step* step = steps; step < steps + count; ++step) {
    float* const out = at(step->out);
    const float *const a = at(step->a), *const b = at(step->b);
    if (step->op == Op::kLoadWeight) {
      decode_row(context.weights[step->index], 0, step->width, out);
    } else if (step->op <= Op::kAppend) {
      const TokenTensor& tensor = context.tensors[step->index];
      Matrix row = tensor.first.from(context.token);
      row.data += context.batch * tensor.batch_stride;
      if (step->op == Op::kLoad) decode_row(row, 0, step->width, out);
      for (int g = 0; g < step->groups && step->op != Op::kLoad; ++g) {
        write_row(a + g * step->a.group_stride, step->width, row);
        row.data += tensor.head_stride;
      }
    } else {
      for (int g = 0; g < step->groups; ++g) {
        run_group(*step, out + g * step->out.group_stride, a + g * step->a.group_stride,
                  b + g * step->b.group_stride);
      }
    }
  }
}

}  // namespace
}  // namespace attn8
