// The blocks of data that the flash loop and the kernels hand each other.
//
// Queries lie across the vector lanes, in strips of two vectors; keys come in tiles. Codes are
// packed into 32-bit words along the axis that a product sums over. Scores are in units of log2.
#pragma once

#include <array>
#include <cstdint>

#include "core/rows.h"

namespace attn8 {

constexpr int kTile = 64;   // One bit per key fits a KeyBits.
constexpr int kGroup = 16;  // The products can start at any multiple of this many keys.
constexpr int kMaxStrip = 32;
constexpr int kMaxWidth = 512;
constexpr int kRowAlign = 16;  // Rows of floats are padded to the widest vector.
constexpr int kKeyAlign = 8;   // The products take keys in multiples of the tallest register tile.
constexpr int kRun = 64;       // The most terms that a codec with narrow accumulators sums at once.

constexpr float kLog2E = 1.44269504f;
constexpr float kLn2 = 0.69314718f;

// An additive mask below this outweighs any score, unless its whole row is as low.
constexpr float kFaint = -1e37f;

// Up to this size, a bias can join a score in units of log2 and lose nothing that counts.
constexpr float kMild = 256;

using KeyBits = uint64_t;

constexpr int64_t ceil_div(int64_t x, int64_t step) { return (x + step - 1) / step; }
constexpr int round_up(int x, int step) { return (x + step - 1) / step * step; }
constexpr KeyBits first_bits(int64_t count) {
  return count <= 0 ? 0 : count >= kTile ? ~KeyBits{0} : (KeyBits{1} << count) - 1;
}

// Tokens become (x - centre) * gain, channel by channel.
struct Conditioning {
  const float* centre;  // Q and K may have none.
  const float* gain;
  // A token smaller than this stays uncentred, since centring would only enlarge it. A squared
  // norm after the gain for Q and K; the largest magnitude after the gain for V.
  float too_small;
};

// Up to a tile of consecutive tokens. Those not present are never read.
struct Tokens {
  const Rows* rows;
  int64_t first;
  KeyBits present;
  Conditioning conditioning;
  bool round_to_fp8;
};

// Dot products of the conditioned tokens with fixed vectors: the terms that centring takes out.
struct Projections {
  const float* vectors;  // [count][padded width]
  int count;
  float offset;  // Added for centred tokens.
  float* out;    // [count][out_stride]
  int64_t out_stride;
};

// A strip of queries or a tile of keys.
struct CodedTokens {
  float* steps;     // [capacity]; NaN marks a token that is not finite.
  int32_t* starts;  // [runs][capacity]: cancels the queries' offset. Keys only.
  int32_t* words;   // [words per token][capacity]

  CodedTokens moved(int64_t by) const { return {steps + by, starts + by, words + by}; }
};

// What predicts the noise that a block's codes put on the scores.
struct Grain {
  float step = 0;          // The largest.
  float squared_norm = 0;  // The largest.
  KeyBits uncentred = 0;
};

// Each token of V is divided by its size, and that size joins the token's score.
struct alignas(64) ValueSizes {
  float log2_size[kTile];     // Minus infinity for an absent token, NaN for one that is not finite.
  float centred_mass[kTile];  // 1 / size for a centred token, otherwise zero.
  float plain_mass[kTile];    // 1 / size for the others.
  bool any_plain;
};

struct CodedValues {
  ValueSizes* sizes;
  float* steps;    // [padded width]
  int32_t* words;  // [words per channel][padded width]
};

// Cache lines that a product fetches as it goes. Fetching them at once would stall it.
using Prefetches = std::array<const char*, kTile / 2>;

// One strip against one tile. The weight of a key is exp(level) * 2^(lift + value - top).
struct alignas(64) Scores {
  float values[kTile * kMaxStrip];  // [key][strip]
  float top[kMaxStrip];
  float level[kMaxStrip];
  float lift[kMaxStrip];
  int first = 0;  // The key of the tile that the values start with.
  int keys;       // A multiple of kKeyAlign.
  const Prefetches* prefetches = nullptr;
};

struct alignas(64) Weights {
  int32_t words[kTile / 2 * kMaxStrip];  // [word][strip]
  float steps[kMaxStrip];
  int keys;
  const Prefetches* prefetches = nullptr;
};

// The running softmax of one strip. Every sum is relative to exp(level).
struct alignas(64) RunningRows {
  float level[kMaxStrip];
  float centred_mass[kMaxStrip];
  float plain_mass[kMaxStrip];
  float* sums;  // [padded width][strip]
  int width;
};

struct alignas(64) TileMask {
  float decoded[kMaxStrip * kTile];
  const char* bias;  // A strip of rows of kTile floats, in the caller's mask or in `decoded`.
  int64_t bias_stride;
  int32_t visible[2][kMaxStrip];  // Each query's KeyBits, low half first.
  bool hides;
  bool has_bias;
  bool sizes_join_late;  // A huge bias would swallow the sizes of V, and a soft cap bend them.
};

enum class BiasKind { kZero, kHidden, kFaint, kMild, kGeneral };

// What a tile's scores need beyond the product.
struct Adjustments {
  const TileMask* mask;
  const float* log2_size;  // Null if the product has added it.
  float softcap;           // Zero for none.
  const float* query_terms;
  const float* key_terms;
  KeyBits uncentred_queries;
  KeyBits uncentred_keys;
};

constexpr int kMostDirectRows = 16;

// One query's running softmax, in natural units, and what it sees of the present tile.
struct DirectRow {
  const float* query = nullptr;  // Scaled and padded.
  float* sums = nullptr;
  float level = 0;
  float mass = 0;
  KeyBits visible = 0;
  Matrix bias = {};
};

// A tile of one head's keys or values in a cache's page.
struct PageBlock {
  const char* header = nullptr;
  const char* body = nullptr;
  int bits = 0;  // With 32, the body holds padded rows of floats.

  bool has_codes() const { return bits > 0 && bits < 32; }
};

struct DirectTile {
  Tokens keys, values;
  PageBlock key_block, value_block;  // One that has codes stands in for the tokens.
  PageBlock next_key_block;
  float softcap;
};

// Row i of the output is sums * unit * sum_factor[i] + centre * centre_factor[i].
struct OutputRows {
  Matrix out;
  int count;
  const float* unit;
  const float* centre;
  const float* sum_factor;
  const float* centre_factor;
};

}  // namespace attn8
