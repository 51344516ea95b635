#include "core/direct.h"

#include <cfloat>
#include <cmath>
#include <optional>
#include <stdexcept>

#include "core/visibility.h"

namespace attn8 {
namespace {

constexpr int64_t kTilesPerSplit = 16;

struct Query {
  int64_t head, token;
  float *out, *lse;  // The second may be null.
};

// Up to kMostDirectRows queries that share a key head.
struct RowGroup {
  const Sequence* sequence;
  int64_t key_head;
  std::span<const Query> queries;
  int64_t first_partial = 0;
};

// For each row of each split: the level, the mass, then the sums.
class Partials {
 public:
  Partials(int64_t splits, int width) : size_(round_up(width, kRowAlign) + kRowAlign) {
    floats_.resize(splits * kMostDirectRows * size_);
  }
  float* sums(int64_t split, int row) const {
    return floats_.data() + (split * kMostDirectRows + row) * size_;
  }
  float& level(int64_t split, int row) const { return sums(split, row)[size_ - 2]; }
  float& mass(int64_t split, int row) const { return sums(split, row)[size_ - 1]; }
  void clear(int64_t split, int row) const { std::fill_n(sums(split, row), size_, 0.0f); }

 private:
  int size_;
  Buffer<float> floats_;
};

int64_t splits_of(const Sequence& sequence) {
  return ceil_div(sequence.keys, kTilesPerSplit * kTile);
}

void add_groups(const Sequence& sequence, int64_t key_head, std::span<const Query> queries,
                std::vector<RowGroup>& groups) {
  for (size_t first = 0; first < queries.size(); first += kMostDirectRows) {
    const size_t count = std::min<size_t>(kMostDirectRows, queries.size() - first);
    groups.push_back({&sequence, key_head, queries.subspan(first, count)});
  }
}

// One head's keys or values, tile by tile: first its pages, then its other tokens.
class TileReader {
 public:
  TileReader(const Problem& problem, const Operand& operand, const RowGroup& group)
      : pages_(operand.pages ? &(*operand.pages)[group.sequence->index] : nullptr),
        count_(operand.page_count()),
        head_(group.key_head),
        rows_(rows_of(problem, operand, *group.sequence, head_)) {}

  PageBlock block(int64_t tile) const {
    return tile < count_ ? (*pages_)[tile]->blocks[head_] : PageBlock{};
  }

  // They are valid until the next call.
  Tokens tokens(int64_t tile, KeyBits present) {
    if (tile >= count_) return {&rows_, (tile - count_) * kTile, present, {}, false};
    page_rows_.width = rows_.width;
    page_rows_.stored = {const_cast<char*>(block(tile).body), Dtype::kFloat32,
                         4 * round_up(rows_.width, kRowAlign), 4};
    return {&page_rows_, 0, present, {}, false};
  }

 private:
  const std::vector<const Page*>* pages_;
  int64_t count_, head_;
  Rows rows_, page_rows_;
};

// Returns the most variance that a page's codes put on a score, averaged over the rows.
float attend_split(const Problem& problem, const RowGroup& group, int64_t split,
                   const Partials& partials, Scratch& scratch) {
  const Sequence& sequence = *group.sequence;
  const int64_t partial = group.first_partial + split;
  const int count = group.queries.size();
  alignas(64) float queries[kMostDirectRows][kMaxWidth];
  DirectRow rows[kMostDirectRows];
  // Neighbours mostly have one head.
  std::optional<Visibility> of_heads[kMostDirectRows];
  const Visibility* visibility[kMostDirectRows];
  Rows of_head;
  for (int r = 0; r < count; ++r) {
    const Query& query = group.queries[r];
    if (r > 0 && query.head == group.queries[r - 1].head) {
      visibility[r] = visibility[r - 1];
    } else {
      visibility[r] = &of_heads[r].emplace(problem, sequence, query.head);
      of_head = rows_of(problem, problem.query, sequence, query.head);
    }
    problem.kernel->read_query(of_head, query.token, problem.scale, queries[r]);
    partials.clear(partial, r);
    rows[r] = {.query = queries[r], .sums = partials.sums(partial, r), .level = -FLT_MAX};
  }

  TileReader keys(problem, problem.key, group), values(problem, problem.value, group);
  float most_variance = 0;
  const int64_t end = std::min((split + 1) * kTilesPerSplit, ceil_div(sequence.keys, kTile));
  for (int64_t tile = split * kTilesPerSplit; tile < end; ++tile) {
    KeyBits present = 0;
    int blind = 0;  // Leading rows that see nothing here, as under causality.
    for (int r = 0; r < count; ++r) {
      visibility[r]->read_one(group.queries[r].token, tile, rows[r]);
      present |= rows[r].visible;
      blind += !present;
    }
    if (!present) continue;
    const DirectTile view{.keys = keys.tokens(tile, present),
                          .values = values.tokens(tile, present),
                          .key_block = keys.block(tile),
                          .value_block = values.block(tile),
                          .next_key_block = keys.block(tile + 1),
                          .softcap = problem.softcap};
    const float variance =
        problem.kernel->attend_direct(view, rows + blind, count - blind, scratch.work.data());
    // A query that is not finite must not hide the others' noise.
    most_variance =
        std::max(most_variance, std::isnan(variance) ? INFINITY : variance / (count - blind));
  }
  for (int r = 0; r < count; ++r) {
    partials.level(partial, r) = rows[r].level;
    partials.mass(partial, r) = rows[r].mass;
  }
  return most_variance;
}

void merge_row(const Problem& problem, const RowGroup& group, int r, const Partials& partials) {
  const Sequence& sequence = *group.sequence;
  const Query& query = group.queries[r];
  const Range splits{group.first_partial, group.first_partial + splits_of(sequence)};
  const Matrix sink = problem.sinks.matrix(0, query.head);
  if (splits.size() == 1 && !sink && !query.lse && partials.mass(splits.begin, r) != 0) {
    const float* const sums = partials.sums(splits.begin, r);
    const float share = 1 / partials.mass(splits.begin, r);
    for (int c = 0, width = problem.value_width(); c < width; ++c) query.out[c] = share * sums[c];
    return;
  }
  const double sink_logit = sink ? *sink.floats(0) : -INFINITY;

  double level = std::max<double>(-FLT_MAX, sink_logit);
  for (int64_t s = splits.begin; s < splits.end; ++s)
    level = std::max<double>(level, partials.level(s, r));
  // The exponentials are much of a short call, and mostly of zero.
  const auto gain = [&](int64_t s) {
    return partials.level(s, r) == level ? 1 : std::exp(partials.level(s, r) - level);
  };
  double mass = sink ? std::exp(sink_logit - level) : 0;
  for (int64_t s = splits.begin; s < splits.end; ++s) mass += partials.mass(s, r) * gain(s);

  float* const out = query.out;
  std::fill_n(out, problem.value_width(), 0.0f);
  for (int64_t s = splits.begin; s < splits.end && mass != 0; ++s) {
    const float share = static_cast<float>(gain(s) / mass);
    const float* const sums = partials.sums(s, r);
    for (int c = 0, width = problem.value_width(); c < width; ++c) out[c] += share * sums[c];
  }
  if (query.lse) *query.lse = static_cast<float>(level + std::log(mass));
}

float attend_groups(const Problem& problem, std::span<RowGroup> groups, const Team& team) {
  int64_t splits = 0;
  bool are_whole = true;
  for (RowGroup& group : groups) {
    group.first_partial = splits;
    splits += splits_of(*group.sequence);
    are_whole &= splits_of(*group.sequence) == 1;
  }
  const Partials partials(splits, problem.value_width());
  std::vector<float> variances(splits + 1);
  const auto merge = [&](const RowGroup& group) {
    for (size_t r = 0; r < group.queries.size(); ++r) merge_row(problem, group, r, partials);
  };
  team.run(splits, [&](int64_t split) {
    const RowGroup& group =
        *std::prev(std::ranges::upper_bound(groups, split, {}, &RowGroup::first_partial));
    variances[split] =
        attend_split(problem, group, split - group.first_partial, partials, team.scratch());
    if (are_whole) merge(group);
  });
  if (!are_whole) team.run(groups.size(), [&](int64_t g) { merge(groups[g]); });
  return std::sqrt(std::ranges::max(variances));
}

}  // namespace

float run_direct(const Problem& problem, const Outputs& outputs, Threads threads) {
  if (outputs.out.dtype != Dtype::kFloat32)
    throw std::invalid_argument("the output must be float32");
  int64_t tokens = 0;
  for (const Sequence& sequence : problem.sequences) tokens += sequence.queries;
  std::vector<Query> queries;
  queries.reserve(tokens * problem.query_heads());  // The groups point into it.
  std::vector<RowGroup> groups;
  for (const Sequence& sequence : problem.sequences) {
    for (int64_t key_head = 0; key_head < problem.key_heads(); ++key_head) {
      const size_t first = queries.size();
      for (int64_t member = 0; member < problem.group(); ++member) {
        const int64_t head = key_head * problem.group() + member;
        const Matrix out = outputs.out.matrix(sequence.index, head, sequence.first_query);
        const Matrix lse = outputs.lse.matrix(sequence.index, head, sequence.first_query);
        for (int64_t token = 0; token < sequence.queries; ++token)
          queries.push_back({head, token, out.floats(token), lse ? lse.floats(token) : nullptr});
      }
      add_groups(sequence, key_head, std::span(queries).subspan(first), groups);
    }
  }
  return attend_groups(problem, groups, Team(problem, threads));
}

void attend_tokens(const Problem& problem, const Sequence& sequence, int64_t query_head,
                   std::span<const int32_t> tokens, const Matrix& out, const Team& team) {
  std::vector<Query> queries;
  for (size_t i = 0; i < tokens.size(); ++i)
    queries.push_back({query_head, tokens[i], out.floats(i), nullptr});
  std::ranges::sort(queries, {}, &Query::token);
  std::vector<RowGroup> groups;
  add_groups(sequence, query_head / problem.group(), queries, groups);
  attend_groups(problem, groups, team);
}

}  // namespace attn8
