// Builds a Kernel from an instruction set's two integer codecs.
#pragma once

#include "core/kernel.h"
#include "kernels/adjust.h"
#include "kernels/convolution.h"
#include "kernels/direct.h"
#include "kernels/groups.h"
#include "kernels/image.h"
#include "kernels/linear.h"
#include "kernels/masks.h"
#include "kernels/moments.h"
#include "kernels/pack_tokens.h"
#include "kernels/pack_values.h"
#include "kernels/products.h"
#include "kernels/softmax.h"
#include "kernels/steps.h"
#include "kernels/widened.h"
#include "kernels/write.h"

namespace attn8 {
namespace {

template <class C>
constexpr ScoreKernel score_kernel() {
  return {C::kTermsPerWord, C::kWordMultiple, pack_tokens<C, Side::kQueries>,
          pack_tokens<C, Side::kKeys>, multiply_scores<C>};
}

template <class C>
constexpr ValueKernel value_kernel() {
  return {C::kTermsPerWord, kTile / C::kTermsPerWord, C::kMaxWeightCode, pack_values<C>, softmax<C>,
          accumulate<C>};
}

template <class C>
constexpr LinearKernel linear_kernel() {
  static_assert(kTokenAlign % C::kLinearGroup == 0 && C::kLinearGroup % 2 == 0);
  return {C::kLinearGroup,
          encode_weight_row,
          decode_weight_row,
          pack_linear_tokens<C>,
          multiply_linear<C>,
          pack_linear_tokens<C, 1>,
          multiply_patches<C>,
          has_signal,
          multiply_floats,
          dot_floats,
          write_row};
}

template <class Narrow, class Wide>
constexpr Kernel assemble() {
  return {
      .strip = kStrip,
      .first_key_step = Narrow::kMatrixUnit ? kTile : kGroup,
      .scores = {score_kernel<Narrow>(), score_kernel<Wide>(), score_kernel<Float32>()},
      .values = {value_kernel<Narrow>(), value_kernel<Wide>(), value_kernel<Fp8<Wide>>()},
      .claim_registers = Narrow::claim_registers,
      .release_registers = Narrow::release_registers,
      .sample_row = sample_row,
      .moments = moments,
      .read_visible = read_visible,
      .read_bias = read_bias,
      .adjust = adjust,
      .write_output = write_output,
      .read_query = read_query,
      .attend_direct = attend_direct,
      .run_steps = run_steps,
      .linear = linear_kernel<Narrow>(),
      .image = kImageKernel,
      .sparse = kSparseKernel,
  };
}

}  // namespace
}  // namespace attn8
