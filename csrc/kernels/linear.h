// The product of a linear layer: a tile of tokens against a few strips of weights.
#pragma once

#include "kernels/products.h"
#include "kernels/write.h"

namespace attn8 {
namespace {

// Leaves [token][strip] in `sums`.
template <class C>
[[gnu::noinline]] void multiply_slices(const SlicedBlock& weights, const SlicedBlock& tokens,
                                       int width, int count, float* sums) {
  const auto add_slice = [&](int slice, auto earlier) __attribute__((always_inline)) {
    const CodedTokens across = weights[slice], down = tokens[slice];
    const Floats weight_steps[] = {load(across.steps), load(across.steps + kLanes)};
    const int terms = std::min(C::kRunTerms, width - slice * C::kRunTerms);
    multiply<C>(
        across.words, down.words, kTile, count, ceil_div(terms, C::kTermsPerWord),
        [&](int token) { return C::kQueryOffset ? splat(down.starts[token]) : Ints{}; },
        [&](int token, int v, Floats product) {
          float* const sum = sums + token * kStrip + v * kLanes;
          store(sum, product * down.steps[token] * weight_steps[v] + earlier(sum));
        });
  };
  add_slice(0, [](const float*) { return Floats{}; });
  for (int slice = 1; slice * C::kRunTerms < width; ++slice) {
    add_slice(slice, [](const float* sum) { return load(sum); });
  }
}

template <class C, Dtype kDtype>
void multiply_linear_to(const LinearBlock block) {
  constexpr int kSize = size_of(kDtype);
  alignas(64) float sums[kTile * kStrip];
  Floats squares[kTile];
  std::fill_n(squares, block.count, Floats{});
  for (int first = 0; first < block.outputs; first += kStrip) {
    for (int i = 0; i < block.count; ++i) __builtin_prefetch(block.out.at(i, first), 1);
    SlicedBlock weights = block.weights;
    weights.first = block.weights.first.moved(first / kStrip * block.strip_words);
    multiply_slices<C>(weights, block.tokens, block.width, block.count, sums);

    const int outputs = std::min(kStrip, block.outputs - first);
    for (int i = 0; i < block.count; ++i) {
      char tail[kStrip * kSize];
      char* const to = outputs == kStrip ? block.out.at(i, first) : tail;
      for (int c = 0; c < kStrip; c += kLanes) {
        const Floats sum = load(sums + i * kStrip + c);
        squares[i] += sum * sum;
        encode<kDtype>(to + c * kSize, sum + load(block.bias + first + c));
      }
      if (outputs < kStrip) std::memcpy(block.out.at(i, first), tail, outputs * kSize);
    }
  }
  for (int i = 0; i < block.count; ++i) block.squares[i] = sum_of_lanes(squares[i]);
}

template <class C>
void multiply_linear(const LinearBlock& block) {
  switch (block.out.dtype) {
    case Dtype::kBfloat16: return multiply_linear_to<C, Dtype::kBfloat16>(block);
    case Dtype::kFloat16: return multiply_linear_to<C, Dtype::kFloat16>(block);
    default: return multiply_linear_to<C, Dtype::kFloat32>(block);
  }
}

}  // namespace
}  // namespace attn8
