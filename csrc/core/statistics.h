// Chooses, from a sample of a head's tokens, how to centre and scale them before quantizing.
//
// No choice here changes the exact result; a poor one only costs precision, which the choice of
// score format then sees. docs/numerics.md has the recipe.
#pragma once

#include <span>
#include <vector>

#include "core/kernel.h"

namespace attn8 {

// Fixed but irregular signs, so that the rotation does not gather a regular pattern in one channel.
inline double rotation_sign(int channel) { return 0xd1b54a32d192ed03 >> channel % 64 & 1 ? -1 : 1; }

// Per-channel vectors hold the padded width, with zeros in the padding.
struct Moments {
  std::vector<float> mean, spread;
};

// Samples the tokens whose bit is set, one KeyBits per tile.
Moments sample_moments(const Kernel&, const Rows&, std::span<const KeyBits> tokens, float* work);

// For the query heads that share one key head. Conditioned tokens multiply to scores in log2.
class ScoreScaling {
 public:
  ScoreScaling() = default;
  ScoreScaling(std::vector<Moments> queries, Moments keys, int width, double scale);

  Conditioning for_queries(int64_t member) const;
  Conditioning for_keys() const;
  // A query's product with the key centre, which softmax drops but soft cap, sinks and LSE need.
  Projections query_terms(int64_t member, float* out) const;
  // A key's product with the centre of each query head.
  Projections key_terms(float* out, int64_t out_stride) const;

 private:
  std::vector<Moments> queries_;
  Moments keys_;
  std::vector<float> query_gain_, key_gain_;
  std::vector<float> query_centres_, key_centre_;  // After the gain.
  std::vector<float> centre_products_, small_query_;
  float small_key_ = 0;
};

class ValueScaling {
 public:
  ValueScaling() = default;
  ValueScaling(Moments values, int width);

  Conditioning conditioning() const { return {centre_.data(), gain_.data(), too_small_}; }
  const float* centre() const { return centre_.data(); }
  const float* unit() const { return unit_.data(); }

 private:
  std::vector<float> centre_, unit_, gain_;
  float too_small_ = 0;
};

}  // namespace attn8
