// Chooses the groups of keys that a strip computes, and hands them to the flash loop's steps.
//
// A group is computed if what is at stake in it passes the head's threshold for some row, or if one
// key in it holds more than `most_for_a_key` of some row. A bound rules that out for many groups;
// for the others the true scores do, and a key among those counts from the threshold on. The rest
// are pooled: each counts as its mean key and value.
#pragma once

#include "core/flash.h"
#include "tolerance/groups.h"

namespace attn8 {

// Both are logs of a share of a row.
struct Cutoffs {
  float threshold;
  float most_for_a_key;
};

// One query head, as arranged and as packed.
struct QueryHead {
  const Arranged& arranged;
  const Head& packed;
  const Groups& groups;
  int64_t member;
};

// What a thread knows of the groups of the strip that it rated last.
struct Ratings {
  std::vector<Scores> scores;  // With the mean keys.
  std::vector<float> ratings, bounds;

  static Ratings& of_this_thread() {
    thread_local Ratings own;
    return own;
  }
};

class SelectingStrip {
 public:
  // Adds the tiles that are visible only in part, and selects all the others.
  SelectingStrip(const QueryHead&, int64_t first_slot, int slot_in_scratch, Scratch&);

  void rate(Ratings&);
  // Drops the groups that need not be computed, and adds them pooled.
  void pool(Ratings&, Cutoffs);
  void visit(Range tiles);
  void write(const Matrix& out) const { flash_.write(out, {}); }

  Reach reach() const { return reach_; }
  // The log of the least mass that a row can have, in the units of its exact scores.
  float level(int row) const { return levels_[row] + flash_.query_term(row); }
  int64_t computed_keys() const;
  bool computes(int64_t group) const;

 private:
  using GroupBits = uint8_t;

  GroupBits select(const Ratings&, int64_t tile, Cutoffs);
  void add_pooled(int64_t first_group, Scores&);
  void clear_mask();

  const QueryHead& head_;
  const Kernel& kernel_;
  Scratch& scratch_;
  StripAttention flash_;
  int64_t first_slot_;
  Reach reach_;
  int64_t partly_visible_keys_ = 0;
  alignas(64) float levels_[kMaxStrip];
  std::vector<GroupBits> selected_;  // For each whole tile.
};

// The products take a tile's groups as one range, so a group between two others is computed too.
void fill_ranges(const Kernel&, std::span<float> ratings);

}  // namespace attn8
