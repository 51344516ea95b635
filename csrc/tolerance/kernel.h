// What attention within a tolerance needs from an instruction set, beyond the flash loop's steps.
//
// Rows of floats have a stride that is a multiple of kRowAlign, and counts of tokens are multiples
// of kGroup. Scores are in units of log2.
#pragma once

#include "core/tiles.h"

namespace attn8 {

constexpr int kSampleRows = 32;

// A query sees a key whose rank, among the keys that are not padding, is below the query's limit.
struct SampleScores {
  const float* scores;  // [key][kSampleRows]
  const int32_t* ranks;
  const int32_t* limits;
  int count;
};

// Of a group's scores, averaged over a sample's rows.
struct ScoreSpread {
  float variance;
  float lift;  // How much more the keys weigh than as many copies of their mean.
};

// A strip's scores with the mean keys of some groups. Arrays by group are padded to kRowAlign.
struct GroupScores {
  const Scores* tiles;
  int count;
  const float* stakes;  // What pooling a group could get wrong, over the weight of its mean key.
  // No key's score exceeds that of its group's mean by more than tilt + reach * radius.
  const float* tilts;
  const float* radii;
  const float* reach;  // [strip]
};

struct SparseKernel {
  // Reads the tokens as floats, with the largest magnitude of each, or NaN if it has one.
  void (*gather)(const Rows&, const int32_t* tokens, int count, float* out, float* sizes);

  // scores[token][row] = tokens[token] . columns[:][row]
  void (*score_sample)(const float* columns, const float* tokens, int stride, int count,
                       float* scores);
  // The highest and the sum of each row's visible scores.
  void (*survey_sample)(const SampleScores&, float* tops, float* totals);
  // weights[row][key] = 2^(score - top), or zero if hidden.
  void (*weigh_sample)(const SampleScores&, const float* tops, float* weights, int64_t stride);
  // Adds any number of weighted rows.
  void (*add_rows)(const float* weights, int count, const float* rows, int stride, float* sums);
  // The sum and the highest of each group of weights.
  void (*total_groups)(const float* weights, int groups, float* sums, float* tops);

  // Where each of these tokens' kSampleRows features lie along their principal direction.
  void (*project_tokens)(const float* features, const int32_t* tokens, int count, float* out);
  // The norm of each (row - centre) * gain.
  void (*distances)(const float* rows, int count, int stride, const float* centre,
                    const float* gain, float* out);
  // For kGroup tokens. Also writes how far above the group's mean the rows score each, on average.
  ScoreSpread (*spread_in_group)(const float* scores, const int32_t* tokens, float* key_means);

  // Sets which keys of a tile each query of a strip sees.
  void (*mask_by_rank)(const int32_t* ranks, const int32_t* limits, TileMask&);
  // Raises each row's level, the log of its mass so far, by what the groups must add. Then gives,
  // as the most over the rows and relative to that level, what is at stake in each group, and a
  // bound on the weight of any one key in it.
  void (*rate_groups)(const GroupScores&, float* levels, float* ratings, float* bounds);
  // A bit for each group of the tile in which some score is more than `share` above its row's
  // level.
  unsigned (*find_strong_groups)(const Scores&, const float* levels, float share);
  // Adds a term to each key's scores.
  void (*reweigh)(const float* terms, Scores&);
};

}  // namespace attn8
