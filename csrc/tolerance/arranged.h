// One key head and its query heads as rows of floats, in an order of our choosing.
//
// The slots of the keys hold those that are not padding, then copies up to a whole tile, and once
// they are sorted the mean of each group. Each query head's slots hold its queries, copies up to a
// whole strip, and last the probe: a sample that is computed apart from the others.
#pragma once

#include <span>

#include "core/head.h"
#include "tolerance/prefixes.h"

namespace attn8 {

constexpr int kGroupsPerTile = kTile / kGroup;

// Calls job(range) for pieces that do not depend on the number of threads.
template <class Work>
void in_pieces(const Team& team, int64_t count, int64_t piece, Work job) {
  team.run(ceil_div(count, piece),
           [&](int64_t i) { job(Range{i * piece, std::min(count, (i + 1) * piece)}); });
}

// The i-th of `count` indices below `total`, one from each equal stretch, at irregular places.
inline int64_t spread_index(int64_t i, int64_t count, int64_t total) {
  return (i * 1024 + (i + 1) * 633 % 1024) * total / (count * 1024);
}

class FloatRows {
 public:
  void resize(int64_t count, int width) {
    stride_ = round_up(width, kRowAlign);
    floats_.resize(count * stride_);
  }
  float* operator[](int64_t row) const { return floats_.data() + row * stride_; }
  int stride() const { return stride_; }
  int64_t bytes() const { return floats_.bytes(); }

 private:
  Buffer<float> floats_;
  int stride_ = 0;
};

// Some queries see the tiles before `whole` entirely, and none from `end` on.
struct Reach {
  int64_t whole, end;
};

class Arranged {
 public:
  // In the caller's order. False if a token is not finite.
  bool begin(const Problem&, HeadId, const Prefixes&, const Team&);

  // Tokens may trade places within each of these ranges of slots, before `gather`.
  std::vector<Range> key_chunks() const;
  std::vector<Range> query_chunks() const;
  std::span<int32_t> key_ranks() { return key_ranks_; }
  std::span<int32_t> query_tokens(int64_t member);
  // Reads the tokens into their present slots, and adds the groups' means.
  void gather_sorted(const Team&);

  // The slots as a problem without masks.
  Problem problem(const Recipe&) const;
  int64_t bytes() const { return queries_.bytes() + keys_.bytes() + values_.bytes(); }

  const Problem& source() const { return *source_; }
  const SparseKernel& kernel() const { return source_->kernel->sparse; }
  int64_t members() const { return source_->group(); }
  int64_t query_count() const { return query_count_; }
  int64_t probe_slot() const { return query_slots_ - kSampleRows; }
  int64_t key_count() const { return prefixes_->keys.size(); }
  int64_t mean_slot() const { return ceil_div(key_count(), kTile) * kTile; }
  int64_t key_slots() const { return mean_slot() + ceil_div(groups_, kTile) * kTile; }
  int64_t groups() const { return groups_; }

  const float* query(int64_t member, int64_t slot) const {
    return queries_[member * query_slots_ + slot];
  }
  const FloatRows& keys() const { return keys_; }
  const FloatRows& values() const { return values_; }
  float value_size(int64_t slot) const { return value_sizes_[slot]; }
  const int32_t* ranks() const { return key_ranks_.data(); }
  int32_t token(int64_t member, int64_t slot) const {
    return query_tokens_[member * query_slots_ + slot];
  }
  int32_t limit(int64_t member, int64_t slot) const {
    return prefixes_->limits[token(member, slot)];
  }
  Reach reach(int32_t lowest_limit, int32_t highest_limit) const;
  Reach sorted_reach(int32_t lowest_limit, int32_t highest_limit) const;  // Once they are sorted.

 private:
  int64_t sorted_keys() const { return key_count() / kTile * kTile; }
  Reach reach_in(int64_t chunk, int32_t lowest_limit, int32_t highest_limit) const;
  bool gather(const Team&);

  const Problem* source_ = nullptr;
  const Prefixes* prefixes_ = nullptr;
  HeadId id_{};
  int64_t query_count_ = 0, query_slots_ = 0, groups_ = 0, chunk_ = 0;
  std::vector<int32_t> key_ranks_, query_tokens_;
  std::vector<float> value_sizes_;
  FloatRows queries_, keys_, values_;
};

}  // namespace attn8
