#include "tolerance/sorting.h"

#include <bit>

#include "core/float_mode.h"

namespace attn8 {
namespace {

// Larger ranges are halved one level at a time, so that all threads have work.
constexpr int64_t kTokensPerJob = 512;

struct Part {
  const float* features;
  std::span<int32_t> tokens;
};

class Splitter {
 public:
  Splitter(const SparseKernel& kernel, int64_t leaf) : kernel_(kernel), leaf_(leaf) {}

  std::array<Part, 2> halve(Part part) {
    const int64_t count = part.tokens.size(), half = (count / leaf_ + 1) / 2 * leaf_;
    along_.resize(count);
    order_.resize(count);
    kernel_.project_tokens(part.features, part.tokens.data(), count, along_.data());
    // As integers, ties fall by token and NaN has a place.
    for (int64_t i = 0; i < count; ++i) {
      const uint32_t bits = std::bit_cast<uint32_t>(along_[i]);
      const uint64_t ordered = bits ^ (-(bits >> 31) | 1u << 31);
      order_[i] = ordered << 32 | static_cast<uint32_t>(part.tokens[i]);
    }
    select(half);
    std::ranges::transform(order_, part.tokens.begin(), [](uint64_t x) { return int32_t(x); });
    return {{{part.features, part.tokens.first(half)}, {part.features, part.tokens.subspan(half)}}};
  }

  void sort(Part part) {
    if (std::ssize(part.tokens) <= leaf_) return;
    for (const Part& half : halve(part)) sort(half);
  }

 private:
  // std::nth_element, without its mispredicted branches, and alike in every standard library.
  void select(int64_t smallest) {
    uint64_t *first = order_.data(), *last = first + order_.size();
    const uint64_t* const middle = first + smallest;
    for (uint64_t seed = 0; first < middle && middle < last;) {
      const auto any = [&] {
        seed = seed * 6364136223846793005u + 1442695040888963407u;
        return first[(seed >> 32) * (last - first) >> 32];
      };
      const uint64_t a = any(), b = any(), c = any();
      const uint64_t pivot = std::clamp(c, std::min(a, b), std::max(a, b));
      uint64_t* end_of_lower = first;
      for (uint64_t* at = first; at < last; ++at) {
        std::swap(*at, *end_of_lower);
        end_of_lower += *end_of_lower < pivot;
      }
      (end_of_lower <= middle ? first : last) = end_of_lower;
    }
  }

  const SparseKernel& kernel_;
  int64_t leaf_;
  std::vector<float> along_;
  std::vector<uint64_t> order_;
};

void sort_parts(const SparseKernel& kernel, std::vector<Part> parts, int64_t leaf,
                const Team& team) {
  while (!parts.empty()) {
    std::vector<Part> halves(2 * parts.size());
    team.run(parts.size(), [&](int64_t i) {
      const FloatMode mode(Subnormals::kFlush);
      Splitter splitter(kernel, leaf);
      if (std::ssize(parts[i].tokens) <= kTokensPerJob) return splitter.sort(parts[i]);
      std::ranges::copy(splitter.halve(parts[i]), &halves[2 * i]);
    });
    std::erase_if(halves, [](const Part& part) { return part.tokens.empty(); });
    parts = std::move(halves);
  }
}

}  // namespace

void sort_keys(Arranged& head, std::span<const Sample> probes, Buffer<float>& mixed,
               const Team& team) {
  const float* features = probes[0].scores();
  if (probes.size() > 1) {
    mixed.resize(head.key_count() * kSampleRows);
    features = mixed.data();
    in_pieces(team, head.key_count(), kTokensPerJob, [&](Range keys) {
      for (int r = 0; r < kSampleRows; ++r) {
        const float* const scores = probes[r % probes.size()].scores();
        for (int64_t key = keys.begin; key < keys.end; ++key)
          mixed.data()[key * kSampleRows + r] = scores[key * kSampleRows + r];
      }
    });
  }
  std::vector<Part> parts;
  for (Range chunk : head.key_chunks())
    parts.push_back({features, head.key_ranks().subspan(chunk.begin, chunk.size())});
  sort_parts(head.kernel(), parts, kGroup, team);
}

void sort_queries(Arranged& head, Buffer<float>& features, const Team& team) {
  const int stride = head.keys().stride();
  const float* rows[kSampleRows];
  for (int r = 0; r < kSampleRows; ++r)
    rows[r] = head.keys()[spread_index(r, kSampleRows, head.key_count())];
  std::vector<float> columns, mean(stride), spread(stride);
  head.source().kernel->moments(rows, kSampleRows, stride, mean.data(), spread.data());
  // What all keys share changes no weight.
  const float scale = static_cast<float>(head.source().scale);
  to_columns(rows, stride, scale, columns);
  for (int i = 0; i < stride * kSampleRows; ++i) columns[i] -= scale * mean[i / kSampleRows];

  const int64_t slots = head.probe_slot();
  features.resize(head.members() * slots * kSampleRows);
  std::vector<Part> parts;
  for (int64_t member = 0; member < head.members(); ++member) {
    float* const own = features.data() + member * slots * kSampleRows;
    in_pieces(team, slots, kTokensPerJob, [&](Range queries) {
      head.kernel().score_sample(columns.data(), head.query(member, queries.begin), stride,
                                 queries.size(), own + queries.begin * kSampleRows);
    });
    for (Range chunk : head.query_chunks())
      parts.push_back({own, head.query_tokens(member).subspan(chunk.begin, chunk.size())});
  }
  sort_parts(head.kernel(), parts, head.source().kernel->strip, team);
}

}  // namespace attn8
