// One attention call, as the core sees it.
#pragma once

#include <array>
#include <vector>

#include "core/kernel.h"
#include "core/pages.h"

namespace attn8 {

// [batch, head, row, column]. Strides are in bytes, and zero along axes of size one.
struct Array {
  char* data = nullptr;
  Dtype dtype = Dtype::kFloat32;
  std::array<int64_t, 4> shape = {};
  std::array<int64_t, 4> strides = {};
  bool given = false;
  // Of keys and values whose items share tokens: for each item and row, the item that holds it.
  // Only run_direct reads them.
  const int32_t* holders = nullptr;
  int64_t holders_stride = 0;

  // Some of its indices along an axis. An axis that it repeats stays whole.
  Array narrowed(int axis, int64_t first, int64_t count) const {
    Array part = *this;
    if (shape[axis] == 1) return part;
    if (holders) part.holders += first * (axis == 0 ? holders_stride : axis == 2);
    if (!holders || axis > 0) part.data += first * strides[axis];
    part.shape[axis] = count;
    return part;
  }

  Matrix matrix(int64_t batch, int64_t head, int64_t first_row = 0) const {
    if (!data) return {};
    return {data + batch * strides[0] + head * strides[1] + first_row * strides[2], dtype,
            strides[2], strides[3]};
  }
};

// In place of a block: the descale has one row for each token of the packed sequences.
constexpr int64_t kPerPackedToken = 0;

struct Operand {
  Array values;
  Array descale;  // [sequence, head, block, 1]
  int64_t block = 1;
  float zero_point = 0;
  const PageTable* pages = nullptr;  // The tokens before `values`. Only run_direct reads them.

  int64_t page_count() const { return pages && !pages->empty() ? pages->front().size() : 0; }
  int64_t tokens() const { return page_count() * kTile + values.shape[2]; }
};

// A batch item, or one of the sequences packed along the token axis.
struct Sequence {
  int64_t index;
  int64_t first_query, queries;
  int64_t first_key, keys;
};

// These come from attn8/spec/recipe.py, which explains them.
struct Recipe {
  ScoreFormat scores = kScores8;
  ValueFormat values = kValues8;
  float noise_limit = 0;
};

struct Precision {
  Recipe usual, for_few_outputs;
  int64_t fewest_outputs = 0;
  float padding_bias = 0;
};

// Far enough to reach any key, near enough to add to any index.
constexpr int64_t kUnbounded = int64_t{1} << 60;

// Strips that share a pass over the keys, so that a long head is read from memory once for them.
constexpr int kUsualStripsPerJob = 8, kMostStripsPerJob = 16;

// How the work is divided, which changes no bit of the result. Zero leaves a choice to the core.
struct Schedule {
  enum Split { kBySize, kHeadPerThread, kThreadsPerHead };
  int strips_per_job = 0;
  // Tiles that every strip of a job visits before any moves on: they stay in L2 meanwhile.
  int tiles_per_sweep = 8;
  int split = kBySize;
};

struct Problem {
  const Kernel* kernel = nullptr;
  Schedule schedule;
  Precision precision;
  Operand query, key, value;
  std::vector<Sequence> sequences;

  double scale = 1;
  float softcap = 0;  // Zero for none.
  Array mask;
  Array sinks;  // [1, head, 1, 1]

  // Query i sees keys from i - left to i + right, counted from the last of each if bottom_right.
  int64_t left = kUnbounded, right = kUnbounded;
  bool bottom_right = false;

  Array cos, sin;  // [sequence, 1, position, rotary width]
  bool interleaved = false;

  int64_t query_heads() const { return query.values.shape[1]; }
  int64_t key_heads() const { return key.values.shape[1]; }
  int64_t group() const { return query_heads() / key_heads(); }
  int width() const { return static_cast<int>(query.values.shape[3]); }
  int value_width() const { return static_cast<int>(value.values.shape[3]); }
  int64_t diagonal(const Sequence& s) const { return bottom_right ? s.keys - s.queries : 0; }
};

struct Outputs {
  Array out;
  Array lse;  // [batch, head, query, 1]
};

// One sequence per batch item, or per pair of neighbouring offsets if there are any.
std::vector<Sequence> split_sequences(const Problem&, const std::vector<int64_t>& query_offsets,
                                      const std::vector<int64_t>& key_offsets);

// A mask of padding often has a row for each query. Every head then need read only the first.
Array without_repeated_rows(const Array& mask);

Rows rows_of(const Array&, int64_t item, int64_t head, int64_t first_row = 0);

// One head of one sequence of the problem's query, key or value.
Rows rows_of(const Problem&, const Operand&, const Sequence&, int64_t head);

// These throw std::invalid_argument for anything that would lead the core outside an array.
void check(const Problem&);
void check(const Problem&, const Outputs&);

}  // namespace attn8
