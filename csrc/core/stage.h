// A fused block, or the part of one between two attention calls that Python makes.
#pragma once

#include <array>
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

  // Rows of tokens come as [batch, 1, tokens, width]. Each step of attention has a precision, or
  // else all are exact. Returns the number of tokens that each layer has widened.
  std::vector<int64_t> run(std::span<const Array>, int64_t batch, int64_t tokens,
                           std::span<const Precision>, Threads) const;

 private:
  struct Call;
  struct Tile;
  using Steps = std::span<const Step>;

  std::vector<TokenTensor> token_tensors(std::span<const Array>, int64_t batch,
                                         int64_t tokens) const;
  int64_t weights_of(Steps) const;
  Matrix rows_at(const Tile&, const Place&) const;
  void run_sequences(const Call&, int64_t first_item, int64_t items, Threads) const;
  void attend(const Tile&, const Step&, const Precision*, Threads) const;
  void run_tile(const Tile&, Steps, Threads) const;
  void run_rows(const Tile&, Steps, int64_t first, int64_t last) const;

  const Kernel& kernel_;
  std::vector<Step> steps_;
  std::array<int, kAreas> sizes_;
  std::vector<Linear> layers_;
  std::vector<Matrix> weights_;
};

}  // namespace attn8
