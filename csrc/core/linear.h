// A linear layer, X W^T + b. It is the first half of attention, with the rows of W as the queries
// and the tokens as the keys, so that each token's outputs come out side by side.
//
// Rows are coded in slices, each with a step of its own. A token's result depends on no other.
#pragma once

#include <vector>

#include "core/buffer.h"
#include "core/kernel.h"
#include "core/threads.h"

namespace attn8 {

class Linear {
 public:
  // Keeps no reference to the weights.
  Linear(const Kernel&, const Matrix& weights, int64_t outputs, int inputs, Threads);

  // Returns the tokens whose predicted relative error is above the limit, or not a number.
  std::vector<int64_t> run(const Matrix& in, int64_t tokens, const Matrix& bias, const Matrix& out,
                           float noise_limit, Threads) const;

  int inputs() const { return inputs_; }
  int64_t outputs() const { return outputs_; }
  int64_t bytes() const { return weights_.bytes(); }

 private:
  struct Pass;

  void balance(const Matrix& weights);
  void pack_strip(const Matrix& weights, int64_t strip, float* squared_steps, float* squared_norms);
  void pack_tile(Pass&, int64_t tile, const SlicedBlock&, bool predicts_noise) const;
  void multiply(Pass&, int64_t tile, const SlicedBlock&, int64_t chunk) const;
  SlicedBlock strip_at(int64_t strip) const;
  Rows slice_of(const Matrix&, int slice) const;

  const Kernel& kernel_;
  const int64_t outputs_, strips_;
  const int inputs_, slices_;
  int64_t strip_words_;
  Buffer<int32_t> weights_;
  std::vector<float> input_gain_, weight_gain_;
  // For each slice, summed over the outputs.
  std::vector<float> squared_steps_, squared_norms_;
};

}  // namespace attn8
