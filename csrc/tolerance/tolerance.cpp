#include "tolerance/tolerance.h"

#include <atomic>
#include <cmath>
#include <cstring>
#include <numeric>
#include <stdexcept>

#include "core/float_mode.h"
#include "core/schedule.h"
#include "tolerance/forecast.h"
#include "tolerance/sorting.h"

namespace attn8 {
namespace {

// Shares of the tolerance. They leave room for what a sample misses.
constexpr double kMostRounding = 0.9;  // Above this, the next recipe takes over.
constexpr double kAim = 0.94;
constexpr double kMostForAKey = 2;  // Of its row's weight, if it is to be pooled.

// With fewer queries or keys, sorting and forecasting cost more than pooling saves.
constexpr int64_t kFewestTokens = 1024;

constexpr int kStripsPerJob = 8;
constexpr int64_t kMostKeptBytes = 64 << 20;

// Kept between calls, since fresh pages cost as much as filling them.
struct Workspace {
  Arranged arranged;
  Head packed;
  std::vector<Sample> probes;
  Groups groups;
  Forecast forecast;
  Buffer<float> floats;
};

// One key head, with the query heads that share it.
class HeadRun {
 public:
  HeadRun(Workspace& space, HeadId id, const Outputs& outputs, const Tolerance& tolerance,
          Team& team)
      : space_(space),
        arranged_(space.arranged),
        id_(id),
        outputs_(outputs),
        tolerance_(tolerance),
        team_(team) {}

  void run(std::span<HeadOutcome> outcomes) {
    probe();
    sort_if_it_pays();
    std::vector<int64_t> waiting(arranged_.members());
    std::iota(waiting.begin(), waiting.end(), 0);
    for (int recipe = 0; recipe < std::ssize(tolerance_.recipes) && !waiting.empty(); ++recipe) {
      const Problem slots = arranged_.problem(tolerance_.recipes[recipe]);
      pack(slots, {&slots.sequences[0], 0}, space_.packed, team_);
      std::erase_if(waiting, [&](int64_t member) {
        outcomes[member] = attend(member);
        outcomes[member].recipe = recipe;
        return outcomes[member].error <= tolerance_.error;
      });
    }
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

  void sort_if_it_pays() {
    if (std::min(arranged_.query_count(), arranged_.key_count()) < kFewestTokens) return;
    const auto has_hope = [&](const Sample& x) { return may_pool(arranged_, x, tolerance_.error); };
    if (std::ranges::none_of(space_.probes, has_hope)) return;
    sort_keys(arranged_, space_.probes, space_.floats, team_);
    if (std::ranges::none_of(space_.probes, [&](auto& x) { return may_repay(arranged_, x); })) {
      const auto ranks = arranged_.key_ranks().first(arranged_.key_count());
      return std::iota(ranks.begin(), ranks.end(), 0);
    }
    sort_queries(arranged_, space_.floats, team_);
    arranged_.gather_sorted(team_);
  }

  // An infinite error says that this recipe is too coarse.
  HeadOutcome attend(int64_t member) {
    const QueryHead head{arranged_, space_.packed, space_.groups, member};
    const double limit = tolerance_.error, rounding = measure_rounding(head);
    if (!(rounding <= kMostRounding * limit)) return {.error = INFINITY};

    const bool has_forecast =
        arranged_.groups() > 0 && may_pool(arranged_, space_.probes[member], limit);
    double pooling = std::sqrt(std::pow(kAim * limit, 2) - rounding * rounding);
    if (has_forecast) {
      space_.groups.describe(arranged_, member, space_.probes[member], team_);
      space_.forecast.make(head, most_for_a_key(), space_.floats, team_);
    }
    // A head that misses gets one more try with half the room for pooling, and then none.
    for (const double room : {pooling, pooling / 2, -1.0}) {
      const int threshold = has_forecast && room > 0 ? space_.forecast.choose(room) : kThresholds;
      HeadOutcome outcome = attend_all(head, threshold);
      Misses misses = space_.probes[member].compare(arranged_, out(member), true);
      if (has_forecast) misses += space_.forecast.sample().compare(arranged_, out(member), true);
      outcome.error = misses.relative();
      if (misses.cautious() <= limit) return outcome;
      if (threshold == kThresholds) break;
    }
    return {.error = INFINITY};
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

  HeadOutcome attend_all(const QueryHead& head, int threshold) const {
    const int strip = arranged_.source().kernel->strip;
    const int64_t queries = arranged_.query_count(), per_job = kStripsPerJob * strip;
    const int64_t jobs = ceil_div(queries, per_job);
    std::atomic<int64_t> computed = 0;
    team_.run(jobs, [&](int64_t job, int) {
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
    const bool is_dense = threshold == kThresholds;
    return {.computed = is_dense ? visible : std::min<double>(computed, visible),
            .visible = visible};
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

  Workspace& space_;
  Arranged& arranged_;
  HeadId id_;
  const Outputs& outputs_;
  const Tolerance& tolerance_;
  Team& team_;
};

bool is_plain(const Problem& problem, const Outputs& outputs) {
  const auto [batch, _, queries, width] = problem.query.values.shape;
  return problem.softcap == 0 && !problem.sinks.given && !outputs.lse.given &&
         std::ssize(problem.sequences) == batch && problem.group() > 0 && queries > 0 &&
         std::max(queries, problem.key.tokens()) < INT32_MAX;
}

void check(const Problem& problem, const Tolerance& tolerance) {
  const Array& picture = tolerance.picture;
  if (!(tolerance.error > 0 && tolerance.error < 1) || tolerance.recipes.empty())
    throw std::invalid_argument("a tolerance must be between 0 and 1, and needs a recipe");
  if (picture.given &&
      (picture.dtype != Dtype::kUint8 || picture.shape[0] != problem.query.values.shape[0] ||
       picture.shape[1] != problem.query_heads())) {
    throw std::invalid_argument("the picture needs bytes for each batch item and head");
  }
}

}  // namespace

std::optional<std::vector<HeadOutcome>> run_within(const Problem& problem, const Outputs& outputs,
                                                   const Tolerance& tolerance, Threads threads) {
  check(problem, tolerance);
  if (!is_plain(problem, outputs)) return {};
  Team team(problem, threads);
  std::vector<Prefixes> prefixes;
  for (const Sequence& sequence : problem.sequences) {
    if (!prefixes.empty() && problem.mask.strides[0] == 0) break;
    std::optional<Prefixes> own = find_prefixes(problem, sequence, team);
    if (!own) return {};
    prefixes.push_back(std::move(*own));
  }

  const int64_t heads = problem.sequences.size() * problem.key_heads(), group = problem.group();
  std::vector<HeadOutcome> outcomes(heads * group);
  std::atomic<bool> finite = true;
  run_tasks(threads, heads, [&](int64_t index, Threads helpers) {
    Team own_team(problem, helpers);
    thread_local std::unique_ptr<Workspace> kept;
    std::unique_ptr<Workspace> space = kept ? std::move(kept) : std::make_unique<Workspace>();
    const HeadId id{&problem.sequences[index / problem.key_heads()], index % problem.key_heads()};
    const Prefixes& own = prefixes[id.sequence->index % prefixes.size()];
    if (finite && space->arranged.begin(problem, id, own, own_team)) {
      HeadRun(*space, id, outputs, tolerance, own_team)
          .run({&outcomes[index * group], size_t(group)});
    } else {
      finite = false;
    }
    // The floats are about half of it.
    if (2 * space->arranged.bytes() <= kMostKeptBytes) kept = std::move(space);
  });
  if (!finite) return {};
  return outcomes;
}

}  // namespace attn8
