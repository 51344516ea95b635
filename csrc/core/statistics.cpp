#include "core/statistics.h"

#include <algorithm>
#include <bit>
#include <cfloat>
#include <cmath>

namespace attn8 {
namespace {

// The error of a mean from this many tokens adds 3% to the variance that is left.
constexpr int kSample = 32;
static_assert(kSample <= kTile);

// Tokens this many times the median are outliers, and stay out of the moments.
constexpr float kOutlier = 4;

// Taking a centre out of a score and back in costs float32 precision in proportion to its size.
constexpr float kLargestCentreOverToken = 4096;

// Tokens under this share of the centre's size are left uncentred.
constexpr float kSmallToken = 0.25f;

// No channel counts as quieter than this share of the mean: the sample may have missed its peaks.
constexpr double kQuietestScoreChannel = 1.0 / 16;
constexpr float kQuietestValueChannel = 1.0f / 64;

// A centre of V under this share of the spread gains little, and would spoil exact zeros.
constexpr float kSmallestValueCentre = 0.6f;

int nth_set_bit(KeyBits bits, int64_t n) {
  if (!~bits) return static_cast<int>(n);
  for (; n > 0; --n) bits &= bits - 1;
  return std::countr_zero(bits);
}

// One token from each of kSample equal stretches, the very first included. The golden ratio places
// it within its stretch, so that no period in the data lines up with the sample.
int choose_sample(std::span<const KeyBits> tokens, int64_t* chosen) {
  int64_t total = 0;
  for (KeyBits bits : tokens) total += std::popcount(bits);
  const int count = static_cast<int>(std::min<int64_t>(kSample, total));
  const int64_t span = std::max<int64_t>(kSample, total);
  int64_t tile = 0, before = 0;
  for (int i = 0; i < count; ++i) {
    const int64_t begin = span * i / kSample, end = span * (i + 1) / kSample;
    const int64_t rank = begin + ((end - begin) * (i * 633 % 1024) >> 10);
    while (before + std::popcount(tokens[tile]) <= rank) before += std::popcount(tokens[tile++]);
    chosen[i] = tile * kTile + nth_set_bit(tokens[tile], rank - before);
  }
  return count;
}

// Of positive floats, to within a fifth: bisects their leading bits, without a branch to
// mispredict.
float median(const float* items, int count) {
  int32_t bound = 0;
  for (int32_t bit = 1 << 30; bit >= 1 << 21; bit >>= 1) {
    int below = 0;
    for (int i = 0; i < count; ++i) below += std::bit_cast<int32_t>(items[i]) < (bound | bit);
    bound |= 2 * below < count ? bit : 0;
  }
  return std::bit_cast<float>(bound | 1 << 20);
}

float largest_magnitude(const std::vector<float>& items) {
  float largest = 0;
  for (float x : items) largest = std::max(largest, std::abs(x));
  return largest;
}

// When the sample is all zeros, the first token that is not gives the order of magnitude.
float first_nonzero_size(const Kernel& kernel, const Rows& rows, std::span<const KeyBits> tokens,
                         float* work) {
  for (size_t tile = 0; tile < tokens.size(); ++tile) {
    for (KeyBits bits = tokens[tile]; bits; bits &= bits - 1) {
      const float size = kernel.sample_row(rows, tile * kTile + std::countr_zero(bits), work);
      if (size > 0 && std::isfinite(size)) return size;
    }
  }
  return 1;
}

// The size of each channel after centring, over all the heads, kept away from zero.
std::vector<double> channel_sizes(std::span<const Moments> heads, int width) {
  std::vector<double> sizes(width);
  double total = 0, offsets = 0;
  for (const Moments& head : heads) {
    for (int c = 0; c < width; ++c) {
      sizes[c] += head.spread[c];
      total += head.spread[c];
      offsets += std::abs(head.mean[c]);
    }
  }
  const double floor = std::max({total * kQuietestScoreChannel, offsets * 1e-6, 1e-37}) / width;
  for (double& size : sizes) size = std::max(size, floor);
  return sizes;
}

float dot(const float* a, const float* b, int width) {
  double sum = 0;
  for (int c = 0; c < width; ++c) sum += double{a[c]} * b[c];
  return static_cast<float>(sum);
}

}  // namespace

Moments sample_moments(const Kernel& kernel, const Rows& rows, std::span<const KeyBits> tokens,
                       float* work) {
  const int stride = round_up(rows.width, kRowAlign);
  Moments moments{std::vector<float>(stride), std::vector<float>(stride)};
  int64_t chosen[kSample];
  const int count = choose_sample(tokens, chosen);
  for (int i = 0; i < count; ++i) {
    for (int c = 0; c < rows.width; c += 16) __builtin_prefetch(rows.stored.at(chosen[i], c));
  }

  float sizes[kSample], usable[kSample];
  int usable_count = 0;
  for (int i = 0; i < count; ++i) {
    sizes[i] = kernel.sample_row(rows, chosen[i], work + i * stride);
    if (sizes[i] > 0 && std::isfinite(sizes[i])) usable[usable_count++] = sizes[i];
  }
  if (usable_count == 0) {
    std::fill_n(moments.spread.begin(), rows.width, first_nonzero_size(kernel, rows, tokens, work));
    return moments;
  }

  const float typical = median(usable, usable_count);
  const float* ordinary[kSample];
  int ordinary_count = 0;
  for (int i = 0; i < count; ++i) {
    if (sizes[i] > 0 && sizes[i] / kOutlier <= typical)
      ordinary[ordinary_count++] = work + i * stride;
  }
  kernel.moments(ordinary, ordinary_count, rows.width, moments.mean.data(), moments.spread.data());

  const float smallest = *std::min_element(usable, usable + usable_count);
  if (largest_magnitude(moments.mean) / kLargestCentreOverToken > smallest) {
    for (int c = 0; c < rows.width; ++c) moments.spread[c] += std::abs(moments.mean[c]);
    std::ranges::fill(moments.mean, 0.0f);
  }
  return moments;
}

ScoreScaling::ScoreScaling(std::vector<Moments> queries, Moments keys, int width, double scale)
    : queries_(std::move(queries)), keys_(std::move(keys)) {
  const int stride = round_up(width, kRowAlign);
  const std::vector<double> query_sizes = channel_sizes(queries_, width);
  const std::vector<double> key_sizes = channel_sizes({&keys_, 1}, width);
  const double root_scale = std::sqrt(std::abs(scale) * kLog2E);
  query_gain_.resize(stride);
  key_gain_.resize(stride);
  key_centre_.resize(stride);
  for (int c = 0; c < width; ++c) {
    const double balance = std::sqrt(key_sizes[c] * queries_.size() / query_sizes[c]);
    query_gain_[c] = rotation_sign(c) * std::copysign(root_scale, scale) * balance;
    key_gain_[c] = rotation_sign(c) * root_scale / balance;
    key_centre_[c] = keys_.mean[c] * key_gain_[c];
  }
  small_key_ = kSmallToken * kSmallToken * dot(key_centre_.data(), key_centre_.data(), width);

  query_centres_.resize(queries_.size() * stride);
  float* centre = query_centres_.data();
  for (const Moments& head : queries_) {
    for (int c = 0; c < width; ++c) centre[c] = head.mean[c] * query_gain_[c];
    small_query_.push_back(kSmallToken * kSmallToken * dot(centre, centre, width));
    centre_products_.push_back(dot(centre, key_centre_.data(), width));
    centre += stride;
  }
}

Conditioning ScoreScaling::for_queries(int64_t member) const {
  return {queries_[member].mean.data(), query_gain_.data(), small_query_[member]};
}

Conditioning ScoreScaling::for_keys() const {
  return {keys_.mean.data(), key_gain_.data(), small_key_};
}

Projections ScoreScaling::query_terms(int64_t member, float* out) const {
  return {key_centre_.data(), 1, centre_products_[member], out, 0};
}

Projections ScoreScaling::key_terms(float* out, int64_t out_stride) const {
  return {query_centres_.data(), static_cast<int>(queries_.size()), 0, out, out_stride};
}

// Loud channels are scaled down, so that they do not decide the size of every token.
ValueScaling::ValueScaling(Moments values, int width)
    : centre_(std::move(values.mean)), unit_(centre_.size()), gain_(centre_.size()) {
  float sizes[kMaxWidth];
  int count = 0;
  for (int c = 0; c < width; ++c) {
    const float size = std::max(values.spread[c], std::abs(centre_[c]));
    if (size > 0) sizes[count++] = size;
    if (std::abs(centre_[c]) < kSmallestValueCentre * values.spread[c]) centre_[c] = 0;
  }
  const float floor = std::max({count ? median(sizes, count) : 0, FLT_MIN,
                                largest_magnitude(values.spread) * kQuietestValueChannel});
  for (int c = 0; c < width; ++c) {
    unit_[c] = std::max(values.spread[c], floor);
    gain_[c] = 1 / unit_[c];
    too_small_ = std::max(too_small_, kSmallToken * std::abs(centre_[c]) * gain_[c]);
  }
}

}  // namespace attn8
