// Which keys a query sees: the band of causality and window, and the caller's mask.
#pragma once

#include <vector>

#include "core/lookahead.h"
#include "core/problem.h"

namespace attn8 {

struct Range {
  int64_t begin, end;
  int64_t size() const { return end - begin; }
};

struct TileView {
  KeyBits keys;  // Those that some query of the strip may see.
  bool faint;    // All of the bias is below kFaint.
};

// For one query head of one sequence.
class Visibility {
 public:
  Visibility(const Problem&, const Sequence&, int64_t query_head);

  // The tiles that the band of these queries touches.
  Range tiles(Range queries) const;

  // Adds, to one KeyBits per tile, the keys that some query sees with a bias above the floor.
  void mark_seen(float floor, std::vector<KeyBits>& seen) const;

  // Fills `mask` for a strip and a tile. Keys that are not `present` hide themselves, through their
  // size, unless a bias or the soft cap makes that size join late.
  TileView read(Range queries, int64_t tile, KeyBits present, TileMask& mask) const;

  // Has a part of a dense bias fetched. The part may lie beyond the mask.
  void look_at_bias(Range queries, int64_t tile, Lookahead&) const;

  // For up to a strip, what each query sees of a tile with a bias above the floor.
  void read_rows(Range queries, int64_t tile, float floor, bool use_mask, KeyBits* rows) const;

  // Sets what one query sees of a tile, and its bias.
  void read_one(int64_t query, int64_t tile, DirectRow&) const;

 private:
  KeyBits band(int64_t first_query, int64_t last_query, int64_t tile) const;
  Matrix mask_at(int64_t query, int64_t tile) const;
  int keys_in(int64_t tile) const;

  const Kernel& kernel_;
  Matrix mask_;
  int64_t queries_, keys_;
  int64_t low_, high_;  // Query i sees keys i + low_ to i + high_.
  bool capped_;
};

}  // namespace attn8
