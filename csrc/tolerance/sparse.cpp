#include "tolerance/sparse.h"

#include <atomic>
#include <cmath>
#include <cstring>
#include <numeric>

#include "core/float_mode.h"
#include "core/schedule.h"
#include "tolerance/sorting.h"

namespace attn8 {
namespace {

// Shares of the tolerance. They leave room for what a sample misses.
constexpr double kMostRounding = 0.9;  // Above this, the next recipe takes over.
constexpr double kAim = 0.94;
constexpr double kMostForAKey = 2;  // Of its row's weight, if it is to be pooled.

// One key head, with the query heads that share it.
class SparseRun {
 public:
  SparseRun(SparseSpace& space, Head& packed, HeadId id, const Outputs& outputs,
            const Tolerance& tolerance, Team& team)
      : space_(space),
        arranged_(space.arranged),
        packed_(packed),
        id_(id),
        outputs_(outputs),
        tolerance_(tolerance),
        team_(team) {}

  std::vector<std::optional<HeadOutcome>> run() {
    std::vector<std::optional<HeadOutcome>> outcomes(arranged_.members());
    probe();
    std::vector<int64_t> waiting;
    for (int64_t member = 0; member < arranged_.members(); ++member) {
      if (may_pool(arranged_, space_.probes[member], tolerance_.error)) waiting.push_back(member);
    }
    if (waiting.empty() || !sort_if_it_pays()) return outcomes;
    for (int recipe = 0; recipe < std::ssize(tolerance_.recipes) && !waiting.empty(); ++recipe) {
      const Problem slots = arranged_.problem(tolerance_.recipes[recipe]);
      pack(slots, {&slots.sequences[0], 0}, packed_, team_);
      std::erase_if(waiting, [&](int64_t member) {
        const QueryHead head{arranged_, packed_, space_.groups, member};
        const double rounding = measure_rounding(head);
        if (!(rounding <= kMostRounding * tolerance_.error)) return false;
        if ((outcomes[member] = attend(head, rounding))) outcomes[member]->recipe = recipe;
        return true;
      });
    }
    return outcomes;
  }

 private:
  void probe() {
    space_.probes.resize(arranged_.members());
    int64_t slots[kSampleRows];
    std::iota(slots, slots + kSampleRows, arranged_.probe_slot());
    for (int64_t member = 0; member < arranged_.members(); ++member) {
      space_.probes[member].weigh(arranged_, member, slots, space_.floats, team_);
      space_.probes[member].attend(arranged_, space_.floats, team_);
    }
  }

  bool sort_if_it_pays() {
    sort_keys(arranged_, space_.probes, space_.floats, team_);
    if (std::ranges::none_of(space_.probes, [&](auto& x) { return may_repay(arranged_, x); }))
      return false;
    sort_queries(arranged_, space_.floats, team_);
    arranged_.gather_sorted(team_);
    return true;
  }

  std::optional<HeadOutcome> attend(const QueryHead& head, double rounding) {
    const int64_t member = head.member;
    space_.groups.describe(arranged_, member, space_.probes[member], team_);
    space_.forecast.make(head, most_for_a_key(), space_.floats, team_);
    const double pooling = std::sqrt(std::pow(kAim * tolerance_.error, 2) - rounding * rounding);
    // A head that misses gets one more try, with half the room for pooling.
    for (const double room : {pooling, pooling / 2}) {
      const int threshold = space_.forecast.choose(room);
      if (threshold == kThresholds) break;
      HeadOutcome outcome{.density = attend_all(head, threshold)};
      Misses misses = space_.probes[member].compare(arranged_, out(member), true);
      misses += space_.forecast.sample().compare(arranged_, out(member), true);
      outcome.error = misses.relative();
      if (misses.cautious() <= tolerance_.error) return outcome;
    }
    return {};
  }

  double measure_rounding(const QueryHead& head) const {
    const int strip = arranged_.source().kernel->strip;
    std::vector<float> results(kSampleRows * arranged_.source().value_width());
    in_pieces(team_, kSampleRows, strip, [&](Range rows) {
      const Range slots{arranged_.probe_slot() + rows.begin, arranged_.probe_slot() + rows.end};
      attend_strips(head, slots, kThresholds, [&](const SelectingStrip& done, int64_t) {
        done.write(rows_in(results, rows.begin));
      });
    });
    return space_.probes[head.member].compare(arranged_, rows_in(results, 0), false).cautious();
  }

  // Returns the share of the visible scores that it has computed.
  double attend_all(const QueryHead& head, int threshold) const {
    const int strip = arranged_.source().kernel->strip;
    const int64_t queries = arranged_.query_count(), per_job = kUsualStripsPerJob * strip;
    const int64_t jobs = ceil_div(queries, per_job);
    std::atomic<int64_t> computed = 0;
    team_.run(jobs, [&](int64_t job) {
      // Last strips first: under causality they are the longest, and the short ones fill the gaps.
      const int64_t first = (jobs - 1 - job) * per_job;
      std::vector<float> results(strip * arranged_.source().value_width());
      const Range slots{first, std::min(queries, first + per_job)};
      attend_strips(head, slots, threshold, [&](const SelectingStrip& done, int64_t slot) {
        const Matrix rows = rows_in(results, 0);
        const int64_t count = std::min<int64_t>(strip, queries - slot);
        done.write(rows);
        for (int i = 0; i < count; ++i) {
          std::memcpy(out(head.member).at(arranged_.token(head.member, slot + i)), rows.at(i),
                      rows.row_stride);
        }
        computed += count * done.computed_keys();
        draw(done, head.member, {slot, slot + count});
      });
    });
    double visible = 0;
    for (int64_t slot = 0; slot < queries; ++slot) visible += arranged_.limit(head.member, slot);
    return std::min(1.0, computed / visible);
  }

  template <class Finish>
  void attend_strips(const QueryHead& head, Range slots, int threshold, Finish finish) const {
    const Problem& problem = arranged_.source();
    const int strip = problem.kernel->strip, sweep = problem.schedule.tiles_per_sweep;
    Scratch& scratch = team_.scratch();
    std::vector<SelectingStrip> strips;
    strips.reserve(ceil_div(slots.size(), strip));
    {
      const FloatMode mode(Subnormals::kFlush);
      problem.kernel->claim_registers();
      Ratings& rated = Ratings::of_this_thread();
      int64_t tiles = 0;
      for (int64_t slot = slots.begin; slot < slots.end; slot += strip) {
        SelectingStrip& own = strips.emplace_back(head, slot, strips.size(), scratch);
        tiles = std::max(tiles, own.reach().whole);
        if (threshold == kThresholds) continue;
        own.rate(rated);
        own.pool(rated, {threshold_at(threshold), most_for_a_key()});
      }
      for (int64_t first = 0; first < tiles; first += sweep) {
        for (SelectingStrip& own : strips) own.visit({first, first + sweep});
      }
      problem.kernel->release_registers();
    }
    for (size_t i = 0; i < strips.size(); ++i) finish(strips[i], slots.begin + i * strip);
  }

  void draw(const SelectingStrip& strip, int64_t member, Range slots) const {
    const Matrix picture = tolerance_.picture.matrix(id_.sequence->index, query_head(member));
    const int64_t rows = tolerance_.picture.shape[2], columns = tolerance_.picture.shape[3];
    const int64_t queries = arranged_.query_count();
    for (int64_t row = ceil_div(slots.begin * rows, queries);
         picture && row < ceil_div(slots.end * rows, queries); ++row) {
      for (int64_t column = 0; column < columns; ++column)
        *picture.at(row, column) =
            strip.computes(column * arranged_.key_count() / columns / kGroup);
    }
  }

  // Rows of the output's dtype, in memory that would hold them as floats.
  Matrix rows_in(std::vector<float>& memory, int64_t first) const {
    const Dtype dtype = outputs_.out.dtype;
    const int64_t stride = arranged_.source().value_width() * size_of(dtype);
    return {reinterpret_cast<char*>(memory.data()) + first * stride, dtype, stride, size_of(dtype)};
  }

  float most_for_a_key() const { return std::log2(kMostForAKey * tolerance_.error); }
  int64_t query_head(int64_t member) const { return id_.key_head * arranged_.members() + member; }
  Matrix out(int64_t member) const {
    return outputs_.out.matrix(id_.sequence->index, query_head(member));
  }

  SparseSpace& space_;
  Arranged& arranged_;
  Head& packed_;
  HeadId id_;
  const Outputs& outputs_;
  const Tolerance& tolerance_;
  Team& team_;
};

}  // namespace

std::vector<std::optional<HeadOutcome>> run_sparse(SparseSpace& space, Head& packed, HeadId id,
                                                   const Outputs& outputs,
                                                   const Tolerance& tolerance, Team& team) {
  return SparseRun(space, packed, id, outputs, tolerance, team).run();
}

}  // namespace attn8
