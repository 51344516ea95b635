// One key head of one sequence, with the query heads that share it, in quantized form.
//
// Packing goes in rounds. The first codes everything in the coarsest format that the precision
// allows. Each later one codes again, more finely, the strips and tiles whose scores would be too
// noisy. After the last round nothing refers to the caller's Q, K or V.
#pragma once

#include "core/scratch.h"
#include "core/statistics.h"
#include "core/visibility.h"

namespace attn8 {

struct HeadId {
  const Sequence* sequence;
  int64_t key_head;
};

// Up to kernel.strip consecutive queries of one query head.
struct Strip {
  int64_t index;
  int64_t member;  // Which of the group's query heads.
  Range queries;
};

inline Range queries_of(const Problem& problem, const Sequence& sequence, int64_t strip) {
  const int64_t size = problem.kernel->strip;
  return {strip * size, std::min(sequence.queries, (strip + 1) * size)};
}

// Strips of queries or tiles of keys, in one format.
class CodedBlocks {
 public:
  void reset(int64_t blocks, int capacity, int width, const ScoreKernel&);
  void release();
  CodedTokens operator[](int64_t block) const;
  int64_t bytes() const { return storage_.bytes(); }

  std::vector<Grain> grains;
  std::vector<int64_t> packed;  // The blocks that exist in this format.

 private:
  Buffer<int32_t> storage_;
  int capacity_ = 0, runs_ = 0, words_ = 0;
};

class Head {
 public:
  // Finds the visible keys, takes the statistics and starts the first round.
  void begin(const Problem&, HeadId, Scratch&);
  int64_t pack_jobs() const;
  void pack(int64_t job, Scratch&);
  // Starts another round if one is needed.
  bool refine();
  // Frees the formats that no pair of strip and tile uses.
  void trim();
  int64_t bytes() const;

  const Problem& problem() const { return *problem_; }
  const Sequence& sequence() const { return *id_.sequence; }
  int64_t query_head(int64_t member) const { return id_.key_head * problem_->group() + member; }
  int64_t strips_per_member() const { return strips_per_member_; }
  Strip strip(int64_t index) const;
  KeyBits present(int64_t tile) const { return present_[tile]; }

  // The noise is in units of log2. Zero, or less than the recipe's, stands for the recipe's.
  ScoreFormat format_for(const Strip&, int64_t tile, float noise = 0) const;
  const CodedBlocks& queries(ScoreFormat format) const { return queries_[format]; }
  const CodedBlocks& keys(ScoreFormat format) const { return keys_[format]; }
  float* query_terms(const Strip&) const;
  float* key_terms(int64_t member, int64_t tile) const;

  const ValueKernel& value_kernel() const { return problem_->kernel->values[value_format_]; }
  CodedValues values(int64_t tile) const;
  const ValueScaling& value_scaling() const { return value_scaling_; }

 private:
  Rows query_rows(int64_t member) const;
  Rows key_rows() const;
  Rows value_rows() const;
  std::vector<KeyBits> seen_keys(float floor) const;
  void take_statistics(Scratch&);
  void open_format(ScoreFormat);
  bool too_noisy(const Grain& queries, const Grain& keys, float noise = 0) const;
  bool rounds_to_fp8(const Operand&) const;
  int64_t value_tile_words() const;
  void pack_strip(const Strip&, Scratch&);
  void pack_tile(int64_t tile, Scratch&);

  const Problem* problem_ = nullptr;
  HeadId id_{};
  int64_t strips_per_member_ = 0;
  std::vector<KeyBits> present_;  // Per tile, the keys that some query sees.
  ScoreScaling score_scaling_;
  ValueScaling value_scaling_;

  float noise_limit_ = 0;
  ScoreFormat coarsest_ = kScores8, finest_ = kScores8;
  CodedBlocks queries_[kScoreFormats], keys_[kScoreFormats];
  Buffer<float> query_terms_, key_terms_;

  ValueFormat value_format_ = kValues8;
  Buffer<ValueSizes> value_sizes_;
  Buffer<int32_t> values_;
};

}  // namespace attn8
