#include "core/flash.h"

#include <bit>
#include <cfloat>
#include <cmath>
#include <numbers>
#include <vector>

#include "core/float_mode.h"

namespace attn8 {
namespace {

double log_add(double a, double b) {
  if (b == -INFINITY) return a;
  return std::max(a, b) + std::log1p(std::exp(-std::abs(a - b)));
}

}  // namespace

StripAttention::StripAttention(const Head& head, int64_t index, int slot, Scratch& scratch)
    : head_(head),
      problem_(head.problem()),
      kernel_(*problem_.kernel),
      strip_(head.strip(index)),
      visibility_(problem_, head.sequence(), head.query_head(strip_.member)),
      tiles_(visibility_.tiles(strip_.queries)),
      scratch_(scratch),
      rows_(scratch.rows[slot]) {
  rows_.width = problem_.value_width();
  rows_.sums = scratch.sums.data() + slot * scratch.sums_per_strip;
  std::fill_n(rows_.level, kMaxStrip, -FLT_MAX);
  std::fill_n(rows_.centred_mass, kMaxStrip, 0.0f);
  std::fill_n(rows_.plain_mass, kMaxStrip, 0.0f);
  std::fill_n(rows_.sums, scratch.sums_per_strip, 0.0f);
}

void StripAttention::visit(Range range, bool faint) {
  const int64_t end = std::min(range.end, tiles_.end);
  for (int64_t tile = std::max(range.begin, tiles_.begin); tile < end; ++tile) {
    if (!head_.present(tile)) continue;
    const TileView view =
        visibility_.read(strip_.queries, tile, head_.present(tile), scratch_.mask);
    if (!view.keys) continue;
    any_faint_ |= view.faint;
    if (view.faint != faint) continue;
    // After the last tile of a sweep comes the first of the next strip.
    const int64_t rows_on = tile + 1 < end ? 0 : kernel_.strip;
    visibility_.look_at_bias({strip_.queries.begin + rows_on, strip_.queries.end + rows_on},
                             rows_on ? range.begin : tile + 1, scratch_.lookahead);
    add_tile(tile, view.keys);
  }
}

void StripAttention::visit_faint_tiles_if_they_count() {
  const auto lacks_keys = [](float level) { return level < kFaint / 2; };
  if (any_faint_ && std::any_of(rows_.level, rows_.level + strip_.queries.size(), lacks_keys)) {
    visit(tiles_, true);
  }
}

void StripAttention::add_tile(int64_t tile, KeyBits visible) {
  score(tile, visible, head_.values(tile).sizes->log2_size, scratch_.scores);
  add_scores(tile, scratch_.scores);
}

void StripAttention::add_scores(int64_t tile, Scores& scores) {
  CodedValues values = head_.values(tile);
  const ValueKernel& kernel = head_.value_kernel();
  const int parts = kernel.softmax(scores, *values.sizes, rows_, scratch_.weights);
  scratch_.weights[0].prefetches = scratch_.lookahead.next();
  values.words += scores.first * kernel.words_per_tile / kTile * round_up(rows_.width, kRowAlign);
  for (int part = 0; part < parts; ++part) kernel.accumulate(scratch_.weights[part], values, rows_);
}

void StripAttention::score(int64_t tile, KeyBits visible, const float* log2_size, Scores& scores,
                           float noise) {
  const TileMask& mask = scratch_.mask;
  const bool is_masked = mask.sizes_join_late || mask.has_bias || mask.hides;
  const int first = is_masked ? 0 : std::countr_zero(visible) & -kernel_.first_key_step;
  scores.first = first;
  scores.keys = round_up(std::bit_width(visible), kKeyAlign) - first;
  scores.prefetches = scratch_.lookahead.next();

  const ScoreFormat format = head_.format_for(strip_, tile, noise);
  const CodedBlocks &queries = head_.queries(format), &keys = head_.keys(format);
  const Adjustments adjustments{
      .mask = &mask,
      .log2_size = mask.sizes_join_late ? log2_size : nullptr,
      .softcap = problem_.softcap,
      .query_terms = head_.query_terms(strip_),
      .key_terms = head_.key_terms(strip_.member, tile) + first,
      .uncentred_queries = queries.grains[strip_.index].uncentred,
      .uncentred_keys = keys.grains[tile].uncentred >> first,
  };
  kernel_.scores[format].multiply(queries[strip_.index], keys[tile].moved(first), problem_.width(),
                                  adjustments.key_terms,
                                  mask.sizes_join_late ? nullptr : log2_size + first, scores);
  if (is_masked || adjustments.uncentred_queries || adjustments.uncentred_keys) {
    kernel_.adjust(adjustments, scores);
  }
}

float StripAttention::log2_mass(int row) const {
  const float mass = rows_.centred_mass[row] + rows_.plain_mass[row];
  if (mass == 0) return -INFINITY;
  return rows_.level[row] * kLog2E + std::log2(mass / head_.value_kernel().top_weight);
}

double StripAttention::log_sum_of_keys(int row, float mass) const {
  if (mass == 0) return -INFINITY;
  if (!std::isfinite(mass)) return NAN;
  // The soft cap has already put back what centring the keys took out.
  const double centring = problem_.softcap != 0 ? 0 : query_term(row) * std::numbers::ln2;
  return rows_.level[row] + centring + std::log(mass / head_.value_kernel().top_weight);
}

void StripAttention::write(const Outputs& outputs) const {
  const int64_t batch = head_.sequence().index, query_head = head_.query_head(strip_.member);
  const int64_t first = head_.sequence().first_query + strip_.queries.begin;
  write(outputs.out.matrix(batch, query_head, first), outputs.lse.matrix(batch, query_head, first));
}

void StripAttention::write(const Matrix& out, const Matrix& lse) const {
  const Matrix sink = problem_.sinks.matrix(0, head_.query_head(strip_.member));
  const int count = static_cast<int>(strip_.queries.size());

  float mass[kMaxStrip], sum_factor[kMaxStrip], centre_factor[kMaxStrip];
  for (int i = 0; i < kMaxStrip; ++i) {
    mass[i] = rows_.centred_mass[i] + rows_.plain_mass[i];
    // A row that saw no key has sums of zero, and keeps them.
    sum_factor[i] = 1 / (mass[i] + (mass[i] == 0));
    centre_factor[i] = rows_.centred_mass[i] * sum_factor[i];
  }
  for (int i = 0; i < count && (lse || sink); ++i) {
    const double of_keys = log_sum_of_keys(i, mass[i]);
    const double total = sink ? log_add(of_keys, *sink.floats(0)) : of_keys;
    if (lse) *lse.floats(i) = static_cast<float>(total);
    if (!sink || mass[i] == 0) continue;
    const float share = static_cast<float>(std::exp(of_keys - total));
    sum_factor[i] *= share;
    centre_factor[i] *= share;
  }
  const ValueScaling& scaling = head_.value_scaling();
  kernel_.write_output(rows_,
                       {out, count, scaling.unit(), scaling.centre(), sum_factor, centre_factor},
                       scratch_.work.data());
}

void attend(const Head& head, Range strips, const Outputs& outputs, Scratch& scratch) {
  std::vector<StripAttention> active;
  active.reserve(strips.size());
  Range tiles{kUnbounded, 0};
  for (int slot = 0; slot < strips.size(); ++slot) {
    const Range own = active.emplace_back(head, strips.begin + slot, slot, scratch).tiles();
    if (own.size() > 0) tiles = {std::min(tiles.begin, own.begin), std::max(tiles.end, own.end)};
  }
  {
    const FloatMode mode(Subnormals::kFlush);
    const int sweep = head.problem().schedule.tiles_per_sweep;
    head.problem().kernel->claim_registers();
    for (int64_t first = tiles.begin; first < tiles.end; first += sweep) {
      for (auto& strip : active) strip.visit({first, first + sweep}, false);
    }
    for (auto& strip : active) strip.visit_faint_tiles_if_they_count();
    head.problem().kernel->release_registers();
  }
  for (const auto& strip : active) strip.write(outputs);
}

}  // namespace attn8
