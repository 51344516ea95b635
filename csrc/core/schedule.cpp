#include "core/schedule.h"

#include <atomic>
#include <span>

#include "core/flash.h"

namespace attn8 {
namespace {

// With this many jobs each, threads finish close together.
constexpr int kJobsPerThread = 8;

// Elements of Q, K and V that are held in packed form at once, unless one head has more.
constexpr int64_t kElementsPerWave = int64_t{1} << 22;

// More than this, as floats, would not stay in L2 until its turn.
constexpr int64_t kMostElementsAhead = 1 << 17;

std::vector<HeadId> list_heads(const Problem& problem) {
  std::vector<HeadId> ids;
  ids.reserve(problem.sequences.size() * problem.key_heads());
  for (const Sequence& sequence : problem.sequences) {
    if (sequence.queries == 0 || problem.group() == 0) continue;
    for (int64_t head = 0; head < problem.key_heads(); ++head) ids.push_back({&sequence, head});
  }
  return ids;
}

double work_of(HeadId id) { return id.sequence->queries * (id.sequence->keys + 1.0); }

int64_t elements_of(const Problem& problem, HeadId id) {
  return id.sequence->queries * problem.group() * problem.width() +
         id.sequence->keys * (problem.width() + problem.value_width());
}

int64_t strips_of(const Head& head) { return head.strips_per_member() * head.problem().group(); }

// Runs job(h, i, scratch) for every i below counts[h], as one list.
template <class Job>
void run_all(Team& team, const std::vector<int64_t>& counts, Job job) {
  std::vector<int64_t> starts{0};
  for (int64_t count : counts) starts.push_back(starts.back() + count);
  team.run(starts.back(), [&](int64_t index) {
    const int64_t h = std::ranges::upper_bound(starts, index) - starts.begin() - 1;
    job(h, index - starts[h], team.scratch());
  });
}

void pack_together(const Problem& problem, std::span<const HeadId> ids, std::span<Head> heads,
                   Team& team) {
  team.run(ids.size(), [&](int64_t h) { heads[h].begin(problem, ids[h], team.scratch()); });
  std::vector<int64_t> jobs;
  for (const Head& head : heads) jobs.push_back(head.pack_jobs());
  while (std::ranges::any_of(jobs, [](int64_t count) { return count > 0; })) {
    run_all(team, jobs, [&](int64_t h, int64_t job, Scratch& s) { heads[h].pack(job, s); });
    for (size_t h = 0; h < heads.size(); ++h) {
      jobs[h] = jobs[h] > 0 && heads[h].refine() ? heads[h].pack_jobs() : 0;
    }
  }
}

void attend_together(const Problem& problem, std::span<const Head> heads, const Outputs& outputs,
                     Team& team) {
  int64_t left = 0;
  for (const Head& head : heads) left += strips_of(head);
  // A job reads all of its head's keys, so jobs start large. They shrink so that threads end
  // together. Last strips go first: under causality they are the longest.
  std::vector<std::vector<Range>> strips(heads.size());
  std::vector<int64_t> jobs;
  for (size_t h = 0; h < heads.size(); ++h) {
    for (int64_t end = strips_of(heads[h]), size; end > 0; end -= size, left -= size) {
      const int64_t usual = std::clamp<int64_t>(left / (4 * team.size()), 1, kUsualStripsPerJob);
      const int chosen = problem.schedule.strips_per_job;
      size = std::min(end, chosen ? chosen : usual);
      strips[h].push_back({end - size, end});
    }
    jobs.push_back(strips[h].size());
  }
  run_all(team, jobs, [&](int64_t h, int64_t job, Scratch& scratch) {
    attend(heads[h], strips[h][job], outputs, scratch);
  });
}

// A thread keeps its heads' memory for the next call, since fresh pages cost as much as packing.
class KeptHeads {
 public:
  explicit KeptHeads(size_t count) : heads_(std::move(kept())) { resize(count); }
  ~KeptHeads() {
    int64_t bytes = 0;
    for (const Head& head : heads_) bytes += head.bytes();
    if (bytes <= kMostKeptBytes) kept() = std::move(heads_);
  }

  void resize(size_t count) {
    heads_.resize(std::max(count, heads_.size()));
    count_ = count;
  }
  std::span<Head> all() { return std::span(heads_).first(count_); }

 private:
  static constexpr int64_t kMostKeptBytes = 16 << 20;

  static std::vector<Head>& kept() {
    thread_local std::vector<Head> heads;
    return heads;
  }

  std::vector<Head> heads_;
  size_t count_ = 0;
};

// The lookahead takes the last first.
void look_at(const Problem& problem, HeadId id, const Outputs& outputs, Lookahead& lookahead) {
  if (elements_of(problem, id) > kMostElementsAhead) return;
  const Sequence& sequence = *id.sequence;
  const auto add = [&](const Operand& operand, int64_t head, int64_t tokens) {
    const Rows rows = rows_of(problem, operand, sequence, head);
    lookahead.add(rows.stored, tokens, rows.width);
  };
  const int64_t first = id.key_head * problem.group(), end = first + problem.group();
  for (int64_t head = first; head < end; ++head) {
    lookahead.add(outputs.out.matrix(sequence.index, head, sequence.first_query), sequence.queries,
                  problem.value_width());
  }
  add(problem.value, id.key_head, sequence.keys);
  add(problem.key, id.key_head, sequence.keys);
  for (int64_t head = first; head < end; ++head) add(problem.query, head, sequence.queries);
}

// A small head is best left to one thread, whose cache then holds it from packing to output.
void run_each_alone(const Problem& problem, std::span<const HeadId> ids, const Outputs& outputs,
                    Team& team) {
  const int chosen = problem.schedule.strips_per_job,
            per_job = chosen ? chosen : kUsualStripsPerJob;
  std::atomic<size_t> unclaimed = 0;
  team.run(std::min<int64_t>(team.size(), ids.size()), [&](int64_t) {
    KeptHeads heads(1);
    Head& head = heads.all()[0];
    Scratch& scratch = team.scratch();
    for (size_t h = unclaimed++, next; h < ids.size(); h = next) {
      head.begin(problem, ids[h], scratch);
      do {
        for (int64_t job = 0; job < head.pack_jobs(); ++job) head.pack(job, scratch);
      } while (head.refine());
      // The last heads are claimed late, for whichever thread is free by then.
      const bool looks_ahead = unclaimed + team.size() <= ids.size();
      if (looks_ahead && (next = unclaimed++) < ids.size())
        look_at(problem, ids[next], outputs, scratch.lookahead);
      const int64_t strips = strips_of(head);
      for (int64_t first = 0; first < strips; first += per_job) {
        attend(head, {first, std::min(strips, first + per_job)}, outputs, scratch);
      }
      scratch.lookahead.clear();
      if (!looks_ahead) next = unclaimed++;
    }
  });
}

void run_in_waves(const Problem& problem, std::span<const HeadId> ids, const Outputs& outputs,
                  Team& team) {
  KeptHeads heads(0);
  while (!ids.empty()) {
    size_t count = 0;
    for (int64_t held = 0; count < ids.size() && held < kElementsPerWave; ++count) {
      held += elements_of(problem, ids[count]);
    }
    heads.resize(count);
    pack_together(problem, ids.first(count), heads.all(), team);
    attend_together(problem, heads.all(), outputs, team);
    ids = ids.subspan(count);
  }
}

}  // namespace

void run(const Problem& problem, const Outputs& outputs, Threads threads) {
  Team team(problem, threads);
  const std::vector<HeadId> ids = list_heads(problem);
  double total = 0;
  for (HeadId id : ids) total += work_of(id);
  std::vector<HeadId> small, large;
  for (HeadId id : ids) {
    const bool is_small = work_of(id) * kJobsPerThread * team.size() <= total &&
                          elements_of(problem, id) * team.size() <= kElementsPerWave;
    const int split = problem.schedule.split;
    const bool alone = split == Schedule::kBySize ? is_small : split == Schedule::kHeadPerThread;
    (alone ? small : large).push_back(id);
  }
  run_in_waves(problem, large, outputs, team);
  run_each_alone(problem, small, outputs, team);
}

void pack(const Problem& problem, HeadId id, Head& head, Team& team) {
  pack_together(problem, {&id, 1}, {&head, 1}, team);
}

std::vector<Head> pack(const Problem& problem, Threads threads) {
  Team team(problem, threads);
  const std::vector<HeadId> ids = list_heads(problem);
  std::vector<Head> heads(ids.size());
  pack_together(problem, ids, heads, team);
  for (Head& head : heads) head.trim();
  return heads;
}

void run(const Problem& problem, const std::vector<Head>& heads, const Outputs& outputs,
         Threads threads) {
  Team team(problem, threads);
  attend_together(problem, heads, outputs, team);
}

}  // namespace attn8
