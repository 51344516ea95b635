#include "tolerance/prefixes.h"

#include <atomic>
#include <bit>
#include <cfloat>

#include "core/visibility.h"

namespace attn8 {
namespace {

// A bias this low hides its key from any row that sees another.
constexpr float kHiding = -1e30f;

// Counts the keys that each query sees. False unless they are the first of those that any sees.
bool count_prefixes(const Visibility& visibility, bool has_bias, Range queries,
                    const std::vector<KeyBits>& seen, int32_t* limits) {
  bool ended[kMaxStrip] = {};
  for (size_t tile = 0; tile < seen.size(); ++tile) {
    KeyBits rows[kMaxStrip], not_negative[kMaxStrip], positive[kMaxStrip];
    visibility.read_rows(queries, tile, kHiding, true, rows);
    if (has_bias) {
      visibility.read_rows(queries, tile, -FLT_MIN, true, not_negative);
      visibility.read_rows(queries, tile, 0, true, positive);
    }
    for (int i = 0; i < queries.size(); ++i) {
      if (has_bias && (positive[i] || not_negative[i] != rows[i])) return false;
      if (rows[i] && (ended[i] || rows[i] != (seen[tile] & first_bits(std::bit_width(rows[i])))))
        return false;
      ended[i] |= rows[i] != seen[tile];
      limits[i] += std::popcount(rows[i]);
    }
  }
  return true;
}

}  // namespace

std::optional<Prefixes> find_prefixes(const Problem& problem, const Sequence& sequence,
                                      Team& team) {
  const Array& mask = problem.mask;
  if (problem.left != kUnbounded || mask.strides[1] != 0) return {};
  const Visibility visibility(problem, sequence, 0);
  std::vector<KeyBits> seen(ceil_div(sequence.keys, kTile));
  visibility.mark_seen(kHiding, seen);
  Prefixes prefixes{{}, std::vector<int32_t>(sequence.queries)};
  for (int32_t key = 0; key < sequence.keys; ++key) {
    if (seen[key / kTile] >> key % kTile & 1) prefixes.keys.push_back(key);
  }

  const bool has_bias = mask.given && mask.dtype != Dtype::kBool;
  std::atomic<bool> holds = true;
  if (mask.strides[2] != 0) {
    team.run(ceil_div(sequence.queries, kMaxStrip), [&](int64_t job) {
      const Range queries{job * kMaxStrip, std::min(sequence.queries, (job + 1) * kMaxStrip)};
      if (holds &&
          !count_prefixes(visibility, has_bias, queries, seen, &prefixes.limits[queries.begin]))
        holds = false;
    });
  } else {
    int32_t unused = 0;
    const Range last{sequence.queries - 1, sequence.queries};
    holds = !has_bias || count_prefixes(visibility, true, last, seen, &unused);
    const int64_t lead = problem.diagonal(sequence) + problem.right;
    for (int64_t i = 0, count = 0; i < sequence.queries; ++i) {
      while (count < std::ssize(prefixes.keys) && prefixes.keys[count] <= i + lead) ++count;
      prefixes.limits[i] = static_cast<int32_t>(count);
    }
  }
  // A row whose bias is finite and low throughout sees every key after all.
  if (!holds || prefixes.keys.empty() || (has_bias && std::ranges::count(prefixes.limits, 0)))
    return {};
  return prefixes;
}

}  // namespace attn8
