#include "core/head.h"

#include <cmath>
#include <numeric>

namespace attn8 {
namespace {

constexpr int kBlocksPerPackJob = 8;

// The largest or smallest step and norm among the packed blocks.
template <class Choose>
Grain extreme_grain(const CodedBlocks& blocks, float start, Choose choose) {
  Grain extreme{start, start};
  for (int64_t block : blocks.packed) {
    extreme.step = choose(extreme.step, blocks.grains[block].step);
    extreme.squared_norm = choose(extreme.squared_norm, blocks.grains[block].squared_norm);
  }
  return extreme;
}

}  // namespace

void CodedBlocks::reset(int64_t blocks, int capacity, int width, const ScoreKernel& kernel) {
  capacity_ = capacity;
  runs_ = static_cast<int>(ceil_div(width, kRun));
  words_ = round_up(ceil_div(width, kernel.terms_per_word), kernel.word_multiple);
  storage_.resize(blocks * capacity_ * (1 + runs_ + words_));
  grains.resize(blocks);
}

void CodedBlocks::release() { storage_.release(); }

CodedTokens CodedBlocks::operator[](int64_t block) const {
  int32_t* const start = storage_.data() + block * capacity_ * (1 + runs_ + words_);
  return {reinterpret_cast<float*>(start), start + capacity_, start + (1 + runs_) * capacity_};
}

void Head::begin(const Problem& problem, HeadId id, Scratch& scratch) {
  problem_ = &problem;
  id_ = id;
  const Precision& precision = problem.precision;
  const bool too_few = sequence().queries * problem.value_width() < precision.fewest_outputs;
  const Recipe& recipe = too_few ? precision.for_few_outputs : precision.usual;
  coarsest_ = recipe.scores;
  value_format_ = recipe.values;
  noise_limit_ = recipe.noise_limit * kLog2E;
  strips_per_member_ = ceil_div(sequence().queries, problem.kernel->strip);
  const int64_t strips = strips_per_member_ * problem.group();
  const int64_t tiles = ceil_div(sequence().keys, kTile);

  // The large allocations come first, so that an impossible size fails before any work is done.
  values_.resize(tiles * value_tile_words());
  value_sizes_.resize(tiles);
  query_terms_.resize(strips * problem.kernel->strip);
  key_terms_.resize(problem.group() * tiles * kTile);
  present_ = seen_keys(-INFINITY);
  open_format(coarsest_);
  take_statistics(scratch);

  queries_[coarsest_].packed.resize(strips);
  std::iota(queries_[coarsest_].packed.begin(), queries_[coarsest_].packed.end(), 0);
  keys_[coarsest_].packed.clear();
  for (int64_t tile = 0; tile < tiles; ++tile) {
    if (present_[tile]) keys_[coarsest_].packed.push_back(tile);
  }
}

std::vector<KeyBits> Head::seen_keys(float floor) const {
  std::vector<KeyBits> seen(ceil_div(sequence().keys, kTile));
  const int64_t distinct_masks = problem_->mask.strides[1] == 0 ? 1 : problem_->group();
  for (int64_t member = 0; member < distinct_masks; ++member) {
    Visibility(*problem_, sequence(), query_head(member)).mark_seen(floor, seen);
  }
  return seen;
}

void Head::take_statistics(Scratch& scratch) {
  const auto moments = [&](const Rows& rows, const std::vector<KeyBits>& tokens) {
    return sample_moments(*problem_->kernel, rows, tokens, scratch.work.data());
  };
  std::vector<KeyBits> keys;
  if (problem_->mask.given && problem_->mask.dtype != Dtype::kBool)
    keys = seen_keys(problem_->precision.padding_bias);
  if (std::ranges::all_of(keys, [](KeyBits bits) { return bits == 0; })) keys = present_;

  std::vector<KeyBits> queries(ceil_div(sequence().queries, kTile));
  for (size_t i = 0; i < queries.size(); ++i)
    queries[i] = first_bits(sequence().queries - i * kTile);
  std::vector<Moments> members;
  for (int64_t member = 0; member < problem_->group(); ++member) {
    members.push_back(moments(query_rows(member), queries));
  }
  score_scaling_ = {std::move(members), moments(key_rows(), keys), problem_->width(),
                    problem_->scale};
  value_scaling_ = {moments(value_rows(), keys), problem_->value_width()};
}

void Head::open_format(ScoreFormat format) {
  const Kernel& kernel = *problem_->kernel;
  const int width = problem_->width();
  queries_[format].reset(strips_per_member_ * problem_->group(), kernel.strip, width,
                         kernel.scores[format]);
  keys_[format].reset(present_.size(), kTile, width, kernel.scores[format]);
  finest_ = format;
}

int64_t Head::pack_jobs() const {
  return ceil_div(keys_[finest_].packed.size() + queries_[finest_].packed.size(),
                  kBlocksPerPackJob);
}

void Head::pack(int64_t job, Scratch& scratch) {
  const std::vector<int64_t>&tiles = keys_[finest_].packed, &strips = queries_[finest_].packed;
  const size_t end = std::min<size_t>((job + 1) * kBlocksPerPackJob, tiles.size() + strips.size());
  for (size_t i = job * kBlocksPerPackJob; i < end; ++i) {
    if (i < tiles.size()) {
      pack_tile(tiles[i], scratch);
    } else {
      pack_strip(strip(strips[i - tiles.size()]), scratch);
    }
  }
}

void Head::pack_strip(const Strip& strip, Scratch& scratch) {
  const Rows rows = query_rows(strip.member);
  const Tokens tokens{&rows, strip.queries.begin, first_bits(strip.queries.size()),
                      score_scaling_.for_queries(strip.member), rounds_to_fp8(problem_->query)};
  CodedBlocks& coded = queries_[finest_];
  coded.grains[strip.index] = problem_->kernel->scores[finest_].pack_queries(
      tokens, score_scaling_.query_terms(strip.member, query_terms(strip)), coded[strip.index],
      scratch.work.data());
}

void Head::pack_tile(int64_t tile, Scratch& scratch) {
  // The product adds whole tiles of these, whatever the number of keys.
  for (int64_t member = 0; member < problem_->group(); ++member) {
    std::fill_n(key_terms(member, tile), kTile, 0.0f);
  }
  const Rows keys = key_rows();
  CodedBlocks& coded = keys_[finest_];
  coded.grains[tile] = problem_->kernel->scores[finest_].pack_keys(
      {&keys, tile * kTile, present_[tile], score_scaling_.for_keys(),
       rounds_to_fp8(problem_->key)},
      score_scaling_.key_terms(key_terms(0, tile), present_.size() * kTile), coded[tile],
      scratch.work.data());
  if (finest_ != coarsest_) return;
  const Rows rows = value_rows();
  value_kernel().pack({&rows, tile * kTile, present_[tile], value_scaling_.conditioning(),
                       rounds_to_fp8(problem_->value)},
                      values(tile), scratch.work.data());
}

// Rounding to a step adds a variance of step^2 / 12 to each term of the dot product.
bool Head::too_noisy(const Grain& queries, const Grain& keys, float noise) const {
  const double limit = std::max(noise, noise_limit_);
  const double query_step = queries.step, key_step = keys.step;
  return query_step * query_step * keys.squared_norm + key_step * key_step * queries.squared_norm >
         12 * limit * limit;
}

bool Head::refine() {
  const CodedBlocks &queries = queries_[finest_], &keys = keys_[finest_];
  const auto larger = [](float a, float b) { return std::max(a, b); };
  const Grain worst_queries = extreme_grain(queries, 0, larger);
  const Grain worst_keys = extreme_grain(keys, 0, larger);
  if (finest_ == kScores32 || !too_noisy(worst_queries, worst_keys)) return false;

  open_format(static_cast<ScoreFormat>(finest_ + 1));
  queries_[finest_].packed = queries.packed;
  keys_[finest_].packed = keys.packed;
  std::erase_if(queries_[finest_].packed,
                [&](int64_t strip) { return !too_noisy(queries.grains[strip], worst_keys); });
  std::erase_if(keys_[finest_].packed,
                [&](int64_t tile) { return !too_noisy(worst_queries, keys.grains[tile]); });
  return true;
}

ScoreFormat Head::format_for(const Strip& strip, int64_t tile, float noise) const {
  int format = coarsest_;
  while (format < finest_ &&
         too_noisy(queries_[format].grains[strip.index], keys_[format].grains[tile], noise)) {
    ++format;
  }
  return static_cast<ScoreFormat>(format);
}

void Head::trim() {
  const auto smaller = [](float a, float b) { return std::min(a, b); };
  for (int format = coarsest_; format < finest_; ++format) {
    if (too_noisy(extreme_grain(queries_[format], INFINITY, smaller),
                  extreme_grain(keys_[format], INFINITY, smaller))) {
      queries_[format].release();
      keys_[format].release();
    }
  }
}

int64_t Head::bytes() const {
  int64_t total =
      values_.bytes() + value_sizes_.bytes() + query_terms_.bytes() + key_terms_.bytes();
  for (int format = 0; format < kScoreFormats; ++format) {
    total += queries_[format].bytes() + keys_[format].bytes();
  }
  return total;
}

Strip Head::strip(int64_t index) const {
  return {index, index / strips_per_member_,
          queries_of(*problem_, sequence(), index % strips_per_member_)};
}

float* Head::query_terms(const Strip& strip) const {
  return query_terms_.data() + strip.index * problem_->kernel->strip;
}

float* Head::key_terms(int64_t member, int64_t tile) const {
  return key_terms_.data() + (member * present_.size() + tile) * kTile;
}

int64_t Head::value_tile_words() const {
  return (1 + value_kernel().words_per_tile) * round_up(problem_->value_width(), kRowAlign);
}

CodedValues Head::values(int64_t tile) const {
  int32_t* const start = values_.data() + tile * value_tile_words();
  return {value_sizes_.data() + tile, reinterpret_cast<float*>(start),
          start + round_up(problem_->value_width(), kRowAlign)};
}

bool Head::rounds_to_fp8(const Operand& operand) const {
  return value_format_ == kValuesFp8 && !operand.descale.given;
}

Rows Head::query_rows(int64_t member) const {
  return rows_of(*problem_, problem_->query, sequence(), query_head(member));
}

Rows Head::key_rows() const { return rows_of(*problem_, problem_->key, sequence(), id_.key_head); }

Rows Head::value_rows() const {
  return rows_of(*problem_, problem_->value, sequence(), id_.key_head);
}

}  // namespace attn8
