// What the flash loop needs from an instruction set. A kernel allocates nothing and keeps no state.
#pragma once

#include "core/image.h"
#include "core/linear_kernel.h"
#include "core/steps.h"
#include "core/tiles.h"
#include "tolerance/kernel.h"

namespace attn8 {

// The formats of Q and K, coarsest first.
enum ScoreFormat { kScores8, kScores16, kScores32, kScoreFormats };

// The formats of the softmax weights and V.
enum ValueFormat { kValues8, kValues16, kValuesFp8, kValueFormats };

// Floats of working memory that a packing or output function may use.
constexpr int work_floats(int width) { return (kTile + 1) * round_up(width, kRowAlign); }

struct ScoreKernel {
  int terms_per_word;
  int word_multiple;  // A token's room is rounded up to this many words.
  Grain (*pack_queries)(const Tokens&, const Projections&, const CodedTokens&, float* work);
  Grain (*pack_keys)(const Tokens&, const Projections&, const CodedTokens&, float* work);
  // Adds each key's term, and its log2_size unless that is null.
  void (*multiply)(const CodedTokens& queries, const CodedTokens& keys, int width,
                   const float* key_terms, const float* log2_size, Scores&);
};

struct ValueKernel {
  int terms_per_word;
  int words_per_tile;  // Of each channel.
  float top_weight;    // The running sums are scaled by this.
  void (*pack)(const Tokens&, const CodedValues&, float* work);
  // Returns how many of the two parts, which add up to the weights, it has filled.
  int (*softmax)(Scores&, const ValueSizes&, RunningRows&, Weights* parts);
  void (*accumulate)(const Weights&, const CodedValues&, RunningRows&);
};

struct Kernel {
  int strip;
  int first_key_step;  // kGroup, or kTile for products that take a tile only from its start.
  ScoreKernel scores[kScoreFormats];
  ValueKernel values[kValueFormats];

  // Called around a thread's products, for a matrix unit that other libraries configure too.
  void (*claim_registers)();
  void (*release_registers)();

  // Writes the token's values, padded with zeros, and returns their largest magnitude.
  float (*sample_row)(const Rows&, int64_t token, float* out);
  // The mean, and the mean distance from it, of each channel of the padded rows.
  void (*moments)(const float* const* rows, int count, int width, float* mean, float* spread);

  // For each row of the mask, the keys that are true, or whose bias is not at or below the floor.
  void (*read_visible)(const Matrix& mask, int rows, int keys, float floor, KeyBits* out);
  BiasKind (*read_bias)(const Matrix& mask, int rows, int keys, TileMask&);
  void (*adjust)(const Adjustments&, Scores&);

  void (*write_output)(const RunningRows&, const OutputRows&, float* work);

  void (*read_query)(const Rows&, int64_t token, float scale, float* out);
  // Returns the sum over the rows of the variance that a page's codes put on a score.
  float (*attend_direct)(const DirectTile&, DirectRow* rows, int count, float* work);

  void (*run_steps)(const Step*, int count, const StepContext&);

  LinearKernel linear;
  ImageKernel image;
  SparseKernel sparse;
};

}  // namespace attn8
