// A fused block, or the part of one between two attention calls that Python makes.
#pragma once

#include <array>
#include <atomic>
#include <optional>
#include <vector>

#include "core/linear.h"
#include "core/spans.h"
#include "core/steps.h"

namespace attn8 {

struct StageCall {
  std::span<const Array> arrays;  // Rows of tokens come as [batch, 1, tokens, width].
  int64_t batch, tokens;
  // For each step of attention. One without is exact, and so are all if there are none.
  std::span<const std::optional<Precision>> precisions = {};
  // Tokens that the mask hides at either end of an item then give NaN, and zeros in a cache.
  bool skips_padding = false;
};

class Stage {
 public:
  // `sizes` are the floats of each area.
  // Throws std::invalid_argument for anything that would lead outside an area.
  Stage(const Kernel&, std::vector<Step>, std::array<int, kAreas> sizes, std::vector<Linear> layers,
        std::vector<Matrix> weights);

  const std::vector<Step>& steps() const { return steps_; }
  int64_t attentions() const { return attentions_; }
  int64_t layers() const { return layers_.size(); }

  bool fits(const StageCall&) const;
  // Of a call that fits. Adds the number of tokens that each layer has widened.
  void run(const StageCall&, std::atomic<int64_t>* widened, Threads) const;

 private:
  using Steps = std::span<const Step>;

  struct Call : StageCall {
    const TokenTensor* tensors;
    const Spans& spans;
    std::atomic<int64_t>* widened;
  };

  // Consecutive rows of a call, with their floats in each area but the thread's.
  struct Tile {
    const Call& call;
    int64_t first, count;
    std::array<float*, kAreas> rows;
  };

  void check_bounds(std::array<int, kAreas> sizes) const;
  Spans spans_of(const StageCall&) const;
  int64_t weights_of(Steps) const;
  Matrix rows_at(const Tile&, const Place&) const;
  void fill_skipped(const Call&, int64_t item) const;
  void run_sequences(const Call&, int64_t first_item, int64_t last_item, Threads) const;
  void attend(const Tile&, const Step&, const Precision*, Threads) const;
  void run_tile(const Tile&, Steps, Threads) const;
  void run_rows(const Tile&, Steps, int64_t first, int64_t last) const;

  const Kernel& kernel_;
  std::vector<Step> steps_;
  std::vector<Step> with_tensors_;  // Those that read or write one.
  int64_t attentions_ = 0;
  std::array<int, kAreas> sizes_;
  std::vector<Linear> layers_;
  std::vector<Matrix> weights_;
};

}  // namespace attn8
