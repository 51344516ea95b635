#include "tolerance/arranged.h"

#include <atomic>
#include <climits>
#include <cmath>
#include <numeric>

namespace attn8 {
namespace {

// Under causality tokens are sorted within chunks, and a chunk's own keys are all computed.
constexpr int64_t kCausalChunk = 256;
constexpr int64_t kSlotsPerJob = 512;
constexpr int32_t kNeverSeen = INT32_MAX;

Operand operand_of(const FloatRows& rows, int64_t heads, int64_t count, int64_t width) {
  const int64_t row = rows.stride() * sizeof(float);
  char* const data = reinterpret_cast<char*>(rows[0]);
  return {{data, Dtype::kFloat32, {1, heads, count, width}, {0, count * row, row, 4}, true}, {}};
}

}  // namespace

bool Arranged::begin(const Problem& source, HeadId id, const Prefixes& prefixes, const Team& team) {
  source_ = &source;
  prefixes_ = &prefixes;
  id_ = id;
  groups_ = 0;
  query_count_ = id.sequence->queries;
  query_slots_ = ceil_div(query_count_, kMaxStrip) * kMaxStrip + kSampleRows;
  chunk_ = std::ranges::min(prefixes.limits) >= sorted_keys() ? kUnbounded : kCausalChunk;

  const int64_t most_slots = mean_slot() + ceil_div(mean_slot(), kGroup * kTile) * kTile;
  queries_.resize(members() * query_slots_, source.width());
  keys_.resize(most_slots, source.width());
  values_.resize(most_slots, source.value_width());
  value_sizes_.resize(mean_slot());
  key_ranks_.assign(most_slots, kNeverSeen);
  std::iota(key_ranks_.begin(), key_ranks_.begin() + key_count(), 0);
  query_tokens_.assign(members() * query_slots_, static_cast<int32_t>(query_count_ - 1));
  // Rows that see no key have nothing to tell.
  const int64_t blind =
      std::ranges::find_if(prefixes.limits, [](int x) { return x > 0; }) - prefixes.limits.begin();
  for (int64_t member = 0; member < members(); ++member) {
    const std::span<int32_t> tokens = query_tokens(member);
    std::iota(tokens.begin(), tokens.begin() + query_count_, 0);
    for (int i = 0; i < kSampleRows; ++i)
      tokens[probe_slot() + i] = blind + spread_index(i, kSampleRows, query_count_ - blind);
  }
  return gather(team);
}

std::span<int32_t> Arranged::query_tokens(int64_t member) {
  return std::span(query_tokens_).subspan(member * query_slots_, query_slots_);
}

std::vector<Range> Arranged::key_chunks() const {
  std::vector<Range> found;
  for (int64_t first = 0; first < sorted_keys(); first += chunk_)
    found.push_back({first, std::min(sorted_keys(), first + chunk_)});
  return found;
}

// Queries mix only with those whose keys end in the same chunk.
std::vector<Range> Arranged::query_chunks() const {
  std::vector<Range> found;
  std::pair<int64_t, int64_t> before;
  for (int64_t first = 0; first + kMaxStrip <= query_count_; first += kMaxStrip) {
    const auto [lowest, highest] =
        std::ranges::minmax(std::span(prefixes_->limits).subspan(first, kMaxStrip));
    const std::pair own{lowest / chunk_, ceil_div(highest, chunk_)};
    if (found.empty() || own != before) found.push_back({first, first});
    found.back().end += kMaxStrip;
    before = own;
  }
  return found;
}

bool Arranged::gather(const Team& team) {
  const Problem& problem = *source_;
  const int64_t key_jobs = ceil_div(mean_slot(), kSlotsPerJob);
  const int64_t query_jobs = ceil_div(query_slots_, kSlotsPerJob);
  std::atomic<bool> finite = true;
  const auto read = [&](const Operand& operand, int64_t head, std::span<const int32_t> tokens,
                        float* out, float* sizes) {
    kernel().gather(rows_of(problem, operand, *id_.sequence, head), tokens.data(), tokens.size(),
                    out, sizes);
    int not_finite = 0;
    for (size_t i = 0; i < tokens.size(); ++i) not_finite |= !(sizes[i] < INFINITY);
    if (not_finite) finite = false;
  };
  team.run(key_jobs + members() * query_jobs, [&](int64_t job) {
    float sizes[kSlotsPerJob];
    if (job >= key_jobs) {
      const int64_t member = (job - key_jobs) / query_jobs;
      const int64_t first = (job - key_jobs) % query_jobs * kSlotsPerJob;
      const auto tokens =
          query_tokens(member).subspan(first, std::min(kSlotsPerJob, query_slots_ - first));
      return read(problem.query, id_.key_head * members() + member, tokens,
                  queries_[member * query_slots_ + first], sizes);
    }
    const int64_t first = job * kSlotsPerJob;
    std::vector<int32_t> tokens(std::min(kSlotsPerJob, mean_slot() - first));
    for (size_t i = 0; i < tokens.size(); ++i)
      tokens[i] = prefixes_->keys[std::min<int64_t>(key_ranks_[first + i], key_count() - 1)];
    read(problem.key, id_.key_head, tokens, keys_[first], sizes);
    read(problem.value, id_.key_head, tokens, values_[first], &value_sizes_[first]);
  });
  return finite;
}

void Arranged::gather_sorted(const Team& team) {
  gather(team);
  groups_ = sorted_keys() / kGroup;
  std::array<float, kGroup> shares;
  shares.fill(1.0f / kGroup);
  in_pieces(team, key_slots() - mean_slot(), kTile, [&](Range groups) {
    for (const FloatRows* rows : {&keys_, &values_}) {
      for (int64_t g = groups.begin; g < groups.end; ++g) {
        float* const mean = (*rows)[mean_slot() + g];
        std::fill_n(mean, rows->stride(), 0.0f);
        const float* const first = (*rows)[std::min(g, groups_ - 1) * kGroup];
        kernel().add_rows(shares.data(), kGroup, first, rows->stride(), mean);
      }
    }
  });
}

Reach Arranged::reach(int32_t lowest, int32_t highest) const {
  return groups_ ? sorted_reach(lowest, highest) : reach_in(kTile, lowest, highest);
}

Reach Arranged::sorted_reach(int32_t lowest, int32_t highest) const {
  return reach_in(std::min(chunk_, sorted_keys()), lowest, highest);
}

Reach Arranged::reach_in(int64_t chunk, int32_t lowest, int32_t highest) const {
  const int64_t whole = lowest >= sorted_keys() ? sorted_keys() : lowest / chunk * chunk;
  const int64_t end = std::min(sorted_keys(), ceil_div(highest, chunk) * chunk);
  return {whole / kTile, (highest > sorted_keys() ? mean_slot() : end) / kTile};
}

Problem Arranged::problem(const Recipe& recipe) const {
  Problem slots;
  slots.kernel = source_->kernel;
  slots.precision.usual = recipe;
  slots.scale = source_->scale;
  slots.query = operand_of(queries_, members(), query_slots_, source_->width());
  slots.key = operand_of(keys_, 1, key_slots(), source_->width());
  slots.value = operand_of(values_, 1, key_slots(), source_->value_width());
  slots.sequences = split_sequences(slots, {}, {});
  return slots;
}

}  // namespace attn8
