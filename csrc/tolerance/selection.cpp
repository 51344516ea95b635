#include "tolerance/selection.h"

#include <bit>
#include <cmath>

namespace attn8 {
namespace {

constexpr unsigned kAllGroups = (1 << kGroupsPerTile) - 1;

// Noise on a score, in units of log2, that is harmless where the score only decides.
constexpr float kNoiseForDeciding = 0.5f;

KeyBits keys_of(Range groups) {
  return first_bits(groups.end * kGroup) & ~first_bits(groups.begin * kGroup);
}

Range span_of(const Kernel& kernel, unsigned groups) {
  const int first =
      std::countr_zero(groups) * kGroup / kernel.first_key_step * kernel.first_key_step;
  return {first / kGroup, std::bit_width(groups)};
}

unsigned bits_of(Range groups) { return (1u << groups.end) - (1u << groups.begin); }

}  // namespace

SelectingStrip::SelectingStrip(const QueryHead& head, int64_t first_slot, int slot_in_scratch,
                               Scratch& scratch)
    : head_(head),
      kernel_(*head.packed.problem().kernel),
      scratch_(scratch),
      flash_(head.packed,
             head.member * head.packed.strips_per_member() + first_slot / kernel_.strip,
             slot_in_scratch, scratch),
      first_slot_(first_slot) {
  alignas(64) int32_t limits[kMaxStrip];
  for (int i = 0; i < kernel_.strip; ++i)
    limits[i] = head.arranged.limit(head.member, first_slot + i);
  const auto [lowest, highest] = std::ranges::minmax(std::span(limits, kernel_.strip));
  reach_ = head.arranged.reach(lowest, highest);
  selected_.assign(reach_.whole, kAllGroups);

  clear_mask();
  scratch.mask.hides = true;
  for (int64_t tile = reach_.whole; tile < reach_.end; ++tile) {
    kernel_.sparse.mask_by_rank(head.arranged.ranks() + tile * kTile, limits, scratch.mask);
    uint32_t seen[2] = {};
    for (int half = 0; half < 2; ++half) {
      for (int i = 0; i < kernel_.strip; ++i) seen[half] |= scratch.mask.visible[half][i];
    }
    const KeyBits visible = KeyBits{seen[1]} << 32 | seen[0];
    if (visible) flash_.add_tile(tile, visible);
    partly_visible_keys_ += std::bit_width(visible);
  }
  clear_mask();
}

void SelectingStrip::clear_mask() {
  scratch_.mask.hides = scratch_.mask.has_bias = scratch_.mask.sizes_join_late = false;
}

void SelectingStrip::rate(Ratings& out) {
  const int count = static_cast<int>(reach_.whole * kGroupsPerTile);
  for (int i = 0; i < kernel_.strip; ++i) levels_[i] = flash_.log2_mass(i);
  if (count == 0) return;
  out.scores.resize(std::max<size_t>(out.scores.size(), ceil_div(count, kTile)));
  out.ratings.resize(count + kRowAlign);
  out.bounds.resize(count + kRowAlign);
  for (int first = 0; first < count; first += kTile) {
    alignas(64) float sizes[kTile];
    for (int j = 0; j < kTile; ++j) sizes[j] = first + j < count ? 0 : -INFINITY;
    flash_.score((head_.arranged.mean_slot() + first) / kTile, first_bits(count - first), sizes,
                 out.scores[first / kTile]);
  }
  const Groups& groups = head_.groups;
  kernel_.sparse.rate_groups({out.scores.data(), count, groups.stakes(), groups.tilts(),
                              groups.radii(), groups.reach() + first_slot_},
                             levels_, out.ratings.data(), out.bounds.data());
}

void SelectingStrip::pool(Ratings& rated, Cutoffs cutoffs) {
  for (int64_t tile = 0; tile < reach_.whole; ++tile)
    selected_[tile] = select(rated, tile, cutoffs);
  for (int64_t first = 0; first < reach_.whole * kGroupsPerTile; first += kTile)
    add_pooled(first, rated.scores[first / kTile]);
}

// The comparisons are so turned that a NaN gets its group computed.
SelectingStrip::GroupBits SelectingStrip::select(const Ratings& rated, int64_t tile,
                                                 Cutoffs cutoffs) {
  unsigned selected = 0, doubtful = 0;
  for (int g = 0; g < kGroupsPerTile; ++g) {
    selected |= !(rated.ratings[tile * kGroupsPerTile + g] <= cutoffs.threshold) << g;
    doubtful |= !(rated.bounds[tile * kGroupsPerTile + g] <= cutoffs.most_for_a_key) << g;
  }
  if (selected) selected = bits_of(span_of(kernel_, selected));
  for (doubtful &= ~selected; doubtful;) {
    const int first = std::countr_zero(doubtful);
    const Range run{first, first + std::countr_one(doubtful >> first)};
    doubtful &= ~bits_of(run);
    flash_.score(tile, keys_of(run), head_.groups.loudness() + tile * kTile, scratch_.scores,
                 kNoiseForDeciding);
    const float strong = std::min(cutoffs.most_for_a_key, cutoffs.threshold);
    selected |= kernel_.sparse.find_strong_groups(scratch_.scores, levels_, strong);
  }
  return selected ? bits_of(span_of(kernel_, selected)) : 0;
}

void SelectingStrip::add_pooled(int64_t first_group, Scores& scores) {
  const int64_t tile = (head_.arranged.mean_slot() + first_group) / kTile;
  KeyBits pooled = 0;
  for (int64_t t = first_group / kGroupsPerTile, j = 0; t < reach_.whole && j < kTile; ++t) {
    pooled |= KeyBits{~selected_[t] & kAllGroups} << j;
    j += kGroupsPerTile;
  }
  if (!pooled) return;
  alignas(64) float terms[kTile];
  const float* const log2_size = head_.packed.values(tile).sizes->log2_size;
  const float* const lifts = head_.groups.lifts() + first_group;
  for (int j = 0; j < kTile; ++j) {
    const float either[] = {-INFINITY, log2_size[j] + lifts[j]};
    terms[j] = either[pooled >> j & 1];
  }
  kernel_.sparse.reweigh(terms, scores);
  flash_.add_scores(tile, scores);
}

void SelectingStrip::visit(Range tiles) {
  for (int64_t tile = tiles.begin; tile < std::min(tiles.end, reach_.whole); ++tile) {
    if (selected_[tile]) flash_.add_tile(tile, keys_of(span_of(kernel_, selected_[tile])));
  }
}

int64_t SelectingStrip::computed_keys() const {
  int64_t groups = 0;
  for (GroupBits selected : selected_) groups += std::popcount(selected);
  return groups * kGroup + partly_visible_keys_;
}

bool SelectingStrip::computes(int64_t group) const {
  const int64_t tile = group / kGroupsPerTile;
  return tile < reach_.whole ? selected_[tile] >> group % kGroupsPerTile & 1 : tile < reach_.end;
}

void fill_ranges(const Kernel& kernel, std::span<float> ratings) {
  for (float* tile = ratings.data(); tile < ratings.data() + ratings.size();
       tile += kGroupsPerTile) {
    float from_left[kGroupsPerTile],
        highest = kernel.first_key_step == kGroup ? -INFINITY : INFINITY;
    for (int g = 0; g < kGroupsPerTile; ++g) from_left[g] = highest = std::max(highest, tile[g]);
    highest = -INFINITY;
    for (int g = kGroupsPerTile - 1; g >= 0; --g)
      tile[g] = std::min(from_left[g], highest = std::max(highest, tile[g]));
  }
}

}  // namespace attn8
