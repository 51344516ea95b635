// The part of a fused block between two long attention calls, or the whole of one whose are short.
#pragma once

#include <array>
#include <atomic>
#include <vector>

#include "core/linear.h"
#include "core/problem.h"
#include "core/steps.h"

namespace attn8 {

class Stage {
 public:
  // `sizes` are the floats of each area.
  // Throws std::invalid_argument for anything that would lead outside an area.
  Stage(const Kernel&, std::vector<Step>, std::array<int, kAreas> sizes, std::vector<Linear> layers,
        std::vector<Matrix> weights);

  // Rows of tokens come as [batch, 1, tokens, width]. Returns the number of tokens that each layer
  // has widened.
  std::vector<int64_t> run(std::span<const Array>, int64_t batch, int64_t tokens, Threads) const;

 private:
  struct Tile;

  std::vector<TokenTensor> token_tensors(std::span<const Array>, int64_t batch,
                                         int64_t tokens) const;
  void attend(const Tile&, const Step&, Threads) const;
  void run_tile(const Tile&, std::span<std::atomic<int64_t>> widened, Threads) const;
  void run_rows(const Tile&, int first_step, int last_step, int64_t first, int64_t last) const;

  const Kernel& kernel_;
  std::vector<Step> steps_;
  std::array<int, kAreas> sizes_;
  std::vector<Linear> layers_;
  std::vector<Matrix> weights_;
};

}  // namespace attn8
