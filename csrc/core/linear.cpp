#include "core/linear.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

#include "core/float_mode.h"
#include "core/statistics.h"

namespace attn8 {
namespace {

// A token's outputs are squared and summed by chunks, so that the threads' shares change no bit.
constexpr int kChunk = 128;
static_assert(kChunk % kMaxStrip == 0);

constexpr int64_t kRowsForBalance = 256;
// No column of W counts as quieter than this share of the mean.
constexpr double kQuietestColumn = 1.0 / 16;

// Tiles that do not divide among the threads are cut into this many parts for each.
constexpr int kPartsPerThread = 4;
// Under this many products, a second thread costs more than it saves.
constexpr int64_t kFewestProductsToShare = 1 << 15;

float* work_of_this_thread() {
  thread_local Buffer<float> work;
  work.resize(work_floats(kMaxWidth));
  return work.data();
}

// A block's slices lie end to end, and only the last may be shorter.
int64_t words_of(const Kernel& kernel, int width, int capacity, bool with_starts) {
  const ScoreKernel& codes = kernel.scores[kScores8];
  const int words = round_up(ceil_div(width, codes.terms_per_word), codes.word_multiple);
  return capacity * (1 + with_starts + words);
}

int64_t block_words(const Kernel& kernel, int width, int capacity, bool with_starts) {
  const int rest = width % kernel.slice;
  return width / kernel.slice * words_of(kernel, kernel.slice, capacity, with_starts) +
         (rest ? words_of(kernel, rest, capacity, with_starts) : 0);
}

SlicedBlock block_at(int32_t* start, const Kernel& kernel, int capacity, bool with_starts) {
  return {{reinterpret_cast<float*>(start), start + capacity, start + (1 + with_starts) * capacity},
          words_of(kernel, kernel.slice, capacity, with_starts)};
}

}  // namespace

struct Linear::Pass {
  const Matrix &in, &out;
  const int64_t tokens, chunks;
  std::vector<float> bias;
  std::vector<float> noise;   // [token], squared.
  std::vector<float> signal;  // [token][chunk], squared.

  int count(int64_t tile) const { return std::min<int64_t>(kTile, tokens - tile * kTile); }
};

Linear::Linear(const Kernel& kernel, const Matrix& weights, int64_t outputs, int inputs,
               Threads threads)
    : kernel_(kernel),
      outputs_(outputs),
      strips_(ceil_div(outputs, kernel.strip)),
      inputs_(inputs),
      slices_(ceil_div(inputs, kernel.slice)),
      strip_words_(block_words(kernel, inputs, kernel.strip, false)),
      squared_steps_(slices_),
      squared_norms_(slices_) {
  weights_.resize(strips_ * strip_words_);
  balance(weights);
  std::vector<float> steps(strips_ * slices_), norms(steps.size());
  run_jobs(threads, strips_, [&](int64_t strip, int) {
    pack_strip(weights, strip, &steps[strip * slices_], &norms[strip * slices_]);
  });
  for (size_t i = 0; i < steps.size(); ++i) {
    squared_steps_[i % slices_] += steps[i];
    squared_norms_[i % slices_] += norms[i];
  }
}

// A loud input tends to meet quiet weights. The two share that difference, which needs no data.
void Linear::balance(const Matrix& weights) {
  const int padded = round_up(inputs_, kRowAlign);
  std::vector<float> row(padded);
  std::vector<double> sizes(inputs_);
  const int64_t sampled = std::min(outputs_, kRowsForBalance);
  for (int64_t i = 0; i < sampled; ++i) {
    const Rows rows{.stored = weights, .width = inputs_};
    if (!std::isfinite(kernel_.sample_row(rows, i * outputs_ / sampled, row.data()))) continue;
    for (int c = 0; c < inputs_; ++c) sizes[c] += double{row[c]} * row[c];
  }
  for (double& size : sizes) size = std::sqrt(size);
  const double mean = std::accumulate(sizes.begin(), sizes.end(), 1e-300) / inputs_;
  input_gain_.resize(padded);
  weight_gain_.resize(padded);
  for (int c = 0; c < inputs_; ++c) {
    const double balance = std::sqrt(std::max(sizes[c] / mean, kQuietestColumn));
    input_gain_[c] = rotation_sign(c) * balance;
    weight_gain_[c] = rotation_sign(c) / balance;
  }
}

Rows Linear::slice_of(const Matrix& matrix, int slice) const {
  const int first = slice * kernel_.slice;
  Rows rows{.stored = matrix, .width = std::min(kernel_.slice, inputs_ - first)};
  rows.stored.data = matrix.at(0, first);
  return rows;
}

SlicedBlock Linear::strip_at(int64_t strip) const {
  return block_at(weights_.data() + strip * strip_words_, kernel_, kernel_.strip, false);
}

void Linear::pack_strip(const Matrix& weights, int64_t strip, float* squared_steps,
                        float* squared_norms) {
  const int64_t first = strip * kernel_.strip;
  const int count = std::min<int64_t>(kernel_.strip, outputs_ - first);
  float norms[kMaxStrip];
  for (int slice = 0; slice < slices_; ++slice) {
    const Rows rows = slice_of(weights, slice);
    const Conditioning gains{nullptr, &weight_gain_[slice * kernel_.slice], 0};
    CodedTokens coded = strip_at(strip)[slice];
    coded.squared_norms = norms;
    kernel_.scores[kScores8].pack_queries({&rows, first, first_bits(count), gains, false}, {},
                                          coded, work_of_this_thread());
    for (int i = 0; i < count; ++i) {
      squared_steps[slice] += coded.steps[i] * coded.steps[i];
      squared_norms[slice] += norms[i];
    }
  }
}

// Rounding to a step adds a variance of step^2 / 12 to each term of the dot product.
void Linear::pack_tile(Pass& pass, int64_t tile, const SlicedBlock& block,
                       bool predicts_noise) const {
  const int count = pass.count(tile);
  float* const work = work_of_this_thread();
  float norms[kTile], noise[kTile] = {};
  for (int slice = 0; slice < slices_; ++slice) {
    const Rows rows = slice_of(pass.in, slice);
    const Conditioning gains{nullptr, &input_gain_[slice * kernel_.slice], 0};
    CodedTokens coded = block[slice];
    coded.squared_norms = norms;
    kernel_.scores[kScores8].pack_keys({&rows, tile * kTile, first_bits(count), gains, false}, {},
                                       coded, work);
    const float of_steps = squared_norms_[slice] / 12, of_norms = squared_steps_[slice] / 12;
    for (int i = 0; i < count; ++i) {
      noise[i] += coded.steps[i] * coded.steps[i] * of_steps + norms[i] * of_norms;
    }
  }
  if (predicts_noise) std::copy_n(noise, count, &pass.noise[tile * kTile]);
}

void Linear::multiply(Pass& pass, int64_t tile, const SlicedBlock& block, int64_t chunk) const {
  const FloatMode mode(Subnormals::kFlush);
  const int64_t first = chunk * kChunk;
  float squares[kTile];
  LinearBlock product{
      .weights = strip_at(first / kernel_.strip),
      .strip_words = strip_words_,
      .tokens = block,
      .width = inputs_,
      .count = pass.count(tile),
      .outputs = static_cast<int>(std::min<int64_t>(kChunk, outputs_ - first)),
      .bias = &pass.bias[first],
      .out = pass.out,
      .squares = squares,
  };
  product.out.data = pass.out.at(tile * kTile, first);
  kernel_.multiply_linear(product);
  for (int i = 0; i < product.count; ++i) {
    pass.signal[(tile * kTile + i) * pass.chunks + chunk] = squares[i];
  }
}

std::vector<int64_t> Linear::run(const Matrix& in, int64_t tokens, const Matrix& bias,
                                 const Matrix& out, float noise_limit, Threads threads) const {
  const int64_t tiles = ceil_div(tokens, kTile), chunks = ceil_div(outputs_, kChunk);
  Pass pass{in, out, tokens, chunks, {}, {}, {}};
  pass.bias.resize(chunks * kChunk);
  pass.noise.resize(tokens);
  pass.signal.resize(tokens * chunks);
  if (bias) kernel_.sample_row({.stored = bias, .width = int(outputs_)}, 0, pass.bias.data());
  if (tokens * outputs_ * inputs_ < kFewestProductsToShare) threads.count = 1;

  // A thread packs the tile that it multiplies, so the codes never leave its cache. The last tiles
  // are shared, and packed by each thread that takes a part.
  const int64_t members = threads.members();
  const int64_t whole = members == 1 ? tiles : std::max<int64_t>(0, tiles - members);
  const int64_t parts = std::min(chunks, kPartsPerThread * members);
  std::vector<int64_t> packed(members, -1);
  run_jobs(threads, whole + (tiles - whole) * parts, [&](int64_t job, int member) {
    const int64_t shares = job < whole ? 1 : parts;
    const int64_t tile = job < whole ? job : whole + (job - whole) / parts;
    const int64_t part = job < whole ? 0 : (job - whole) % parts;
    thread_local Buffer<int32_t> codes;
    codes.resize(block_words(kernel_, inputs_, kTile, true));
    const SlicedBlock block = block_at(codes.data(), kernel_, kTile, true);
    if (std::exchange(packed[member], tile) != tile) pack_tile(pass, tile, block, part == 0);
    kernel_.claim_registers();
    for (int64_t chunk = chunks * part / shares; chunk < chunks * (part + 1) / shares; ++chunk) {
      multiply(pass, tile, block, chunk);
    }
    kernel_.release_registers();
  });

  std::vector<int64_t> unresolved;
  for (int64_t token = 0; token < tokens; ++token) {
    const auto first = pass.signal.begin() + token * chunks;
    const float signal = std::accumulate(first, first + chunks, 0.0f);
    const bool resolved = pass.noise[token] < noise_limit * noise_limit * signal;
    if (!resolved || !std::isfinite(signal)) unresolved.push_back(token);
  }
  return unresolved;
}

}  // namespace attn8
