#include "core/linear.h"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <limits>
#include <numeric>
#include <utility>
#include <vector>

#include "core/buffer.h"
#include "core/float_mode.h"

namespace attn8 {
namespace {

// Threads that share some tokens cut their products into parts of about this many, for balance.
constexpr int64_t kProductsPerPart = 1 << 24;
constexpr int kMostPartsPerThread = 8;
// Reading the weights costs about as much as multiplying them with this many tokens.
constexpr int kTokensPerRead = 8;
// Under this many products, or floats to pack, a second thread costs more than it saves.
constexpr int64_t kFewestProductsToShare = 1 << 15, kFewestFloatsToShare = 3 << 12;
// The same for a thread that is already waiting.
constexpr int64_t kFewestFloatsToPost = 1 << 10;
constexpr int kWidenedAtOnce = 32;
// A slice is loud if it has this many times the energy of most, of which there must be enough.
constexpr float kLoudEnergy = 4;
constexpr int kSlicesForEachLoudOne = 4;
constexpr int kExactLogits = 64;
constexpr float kNoLimit = std::numeric_limits<float>::infinity();

// The tokens of one call, with what the products and their check need of each.
struct Packed {
  void resize(const Kernel&, const Linear&, int count);
  void pack(const Kernel&, const LinearCall&, int first, int last) const;
  bool is_resolved(const Kernel&, const LinearCall&, int token) const;

  PackedTokens tokens;
  Buffer<int32_t> words, starts;
  Buffer<TokenRun> runs;
  Buffer<float> steps, offsets;
  Buffer<TokenGrain> grains;
};

void Packed::resize(const Kernel& kernel, const Linear& layer, int count) {
  const int planes = 1 + layer.has_two_planes, rows = round_up(count * planes, kernel.linear.group);
  const int64_t items = int64_t{rows} * layer.codes.slices;
  words.resize(items * kSliceWords), runs.resize(items * kSliceRuns);
  starts.resize(rows), steps.resize(rows), offsets.resize(count), grains.resize(count);
  tokens = {planes, words.data(), runs.data(), starts.data(), steps.data(), grains.data()};
}

void Packed::pack(const Kernel& kernel, const LinearCall& call, int first, int last) const {
  const CodedMatrix& codes = call.layer->codes;
  float* const row = thread_work(codes);
  kernel.linear.pack(codes, call.in, tokens, first, last, row);
  for (int token = first; codes.is_centred && token < last; ++token) {
    kernel.sample_row({.stored = call.in, .width = codes.inputs}, token, row);
    offsets.data()[token] = kernel.linear.dot(row, codes.centre, round_up(codes.inputs, kRowAlign));
  }
}

bool Packed::is_resolved(const Kernel& kernel, const LinearCall& call, int token) const {
  const Linear& layer = *call.layer;
  const auto [squared_step, squared_norm] = grains.data()[token];
  // On an output of unit size. Rounding adds a variance of step^2 / 12 to each term of a product.
  // The weights' share counts only where it is as small as the tokens', which widening removes.
  const float of_weights = layer.codes.bits == 8 ? layer.codes.header->noise : 0;
  const float noise = (squared_step + squared_norm * of_weights) / 12;
  if (!(noise < kNoLimit)) return false;
  if (tokens.steps[token * tokens.planes] == 0) return true;
  return layer.noise_limit == kNoLimit ||
         kernel.linear.has_signal(layer.codes, call.out.from(token),
                                  layer.noise_limit / std::sqrt(noise));
}

// Calls the body with each call's index and a range of tokens, on as many threads as that is worth.
template <class Body>
void share_tokens(Threads threads, int calls, int tokens, int64_t floats, Body body) {
  const int64_t fewest = threads.post ? kFewestFloatsToPost : kFewestFloatsToShare;
  const int parts =
      std::clamp<int64_t>(floats / (fewest / 2), 1, std::min(tokens, threads.members()));
  run_jobs(threads, parts, [&](int64_t part) {
    for (int index = 0; index < calls; ++index)
      body(index, tokens * part / parts, tokens * (part + 1) / parts);
  });
}

// Writes the outputs, and for each call and token whether 8 bits have left it unresolved.
void multiply(const Kernel& kernel, std::span<const LinearCall> calls, int tokens, Threads threads,
              char* unresolved) {
  thread_local std::vector<Packed> own_packed;
  if (own_packed.size() < calls.size()) own_packed.resize(calls.size());
  Packed* const packed = own_packed.data();
  int64_t inputs = 0, outputs = 0, weights = 0;
  for (size_t i = 0; i < calls.size(); ++i) {
    const CodedMatrix& codes = calls[i].layer->codes;
    packed[i].resize(kernel, *calls[i].layer, tokens);
    inputs += codes.inputs, outputs += codes.outputs, weights += codes.inputs * codes.outputs;
  }
  if (tokens * weights < kFewestProductsToShare) threads.count = 1;
  share_tokens(threads, calls.size(), tokens, tokens * inputs, [&](int index, int first, int last) {
    packed[index].pack(kernel, calls[index], first, last);
  });

  // The parts of a call are runs of its panels, and where those are too few, also of its tokens.
  const int64_t members = threads.members(), count = calls.size();
  const int64_t worth = std::max(tokens, kTokensPerRead) * weights / count / kProductsPerPart;
  const int64_t wanted =
      members == 1 ? 1 : members * std::clamp<int64_t>(worth / members, 1, kMostPartsPerThread);
  const int64_t across = std::min(wanted, ceil_div(outputs / count, kMaxPanel));
  const int64_t blocks = ceil_div(tokens, kTokenAlign);
  const int64_t down = std::min(blocks, ceil_div(wanted, across));
  run_jobs(threads, count * across * down, [&](int64_t job) {
    const int64_t index = job / down / across, part = job / down % across, block = job % down;
    const Linear& layer = *calls[index].layer;
    const int64_t panels = ceil_div(layer.codes.outputs, kMaxPanel);
    const auto output_at = [&](int64_t i) {
      return std::min(layer.codes.outputs, panels * i / across * kMaxPanel);
    };
    const auto token_at = [&](int i) {
      return std::min<int>(tokens, blocks * i / down * kTokenAlign);
    };
    const PackedTokens& own = packed[index].tokens;
    thread_local Buffer<int32_t> work, expanded;
    if (layer.codes.bits == 4) expanded.resize(kMaxPanel * kMostSlicesAtOnce * kSliceWords);
    work.resize(round_up(tokens * own.planes, kernel.linear.group) * kMaxPanel);
    const FloatMode mode(Subnormals::kFlush);
    kernel.claim_registers();
    kernel.linear.multiply({&layer.codes, own, token_at(block), token_at(block + 1),
                            output_at(part), output_at(part + 1), layer.bias,
                            layer.is_head() ? packed[index].offsets.data() : nullptr,
                            calls[index].out, work.data(), expanded.data()});
    kernel.release_registers();
  });

  // The check reads a small share of the outputs.
  share_tokens(threads, count, tokens, tokens * outputs / 8, [&](int index, int first, int last) {
    for (int token = first; token < last; ++token)
      unresolved[index * tokens + token] = !packed[index].is_resolved(kernel, calls[index], token);
  });
}

// Padded rows of floats.
Matrix rows_in(std::vector<float>& memory, int64_t count, int width) {
  const int64_t stride = round_up(width, kRowAlign);
  memory.resize(count * stride);
  return {reinterpret_cast<char*>(memory.data()), Dtype::kFloat32, 4 * stride, 4};
}

// Of the tokens in `rows`, whose outputs go to the rows of the call that `chosen` names.
void multiply_floats(const Kernel& kernel, const LinearCall& call, const Matrix& rows,
                     std::span<const int64_t> chosen, int64_t first, int outputs) {
  const Linear& layer = *call.layer;
  alignas(64) float sums[kWidenedAtOnce * kFloatChunk], bias[kFloatChunk] = {};
  kernel.linear.multiply_floats(rows.floats(0), chosen.size(), layer.floats.from(first),
                                layer.codes.inputs, outputs, sums);
  if (layer.bias)
    kernel.sample_row({.stored = layer.bias.from(0, first), .width = outputs}, 0, bias);
  for (size_t i = 0; i < chosen.size(); ++i) {
    float* const row = sums + i * kFloatChunk;
    for (int j = 0; j < outputs; ++j) row[j] += bias[j];
    kernel.linear.write_row(row, outputs, call.out.from(chosen[i], first));
  }
}

// The tokens are brought to unit size first, since their squares may be out of range.
void multiply_in_two_planes(const Kernel& kernel, const LinearCall& call, const Matrix& rows,
                            std::span<const int64_t> chosen, const float* largest,
                            Threads threads) {
  const CodedMatrix& codes = call.layer->codes;
  int exponents[kWidenedAtOnce];
  for (size_t i = 0; i < chosen.size(); ++i) {
    exponents[i] = std::isfinite(largest[i]) && largest[i] > 0 ? std::ilogb(largest[i]) : 0;
    for (float& x : std::span(rows.floats(i), codes.inputs)) x = std::scalbn(x, -exponents[i]);
  }
  const int outputs = codes.outputs;
  std::vector<float> memory, bias(round_up(outputs, kRowAlign));
  const Linear finer{codes, {}, {}, kNoLimit, true};
  const LinearCall again{&finer, rows, rows_in(memory, chosen.size(), outputs)};
  char ignored[kWidenedAtOnce];
  multiply(kernel, {&again, 1}, chosen.size(), threads, ignored);
  if (call.layer->bias) kernel.sample_row({call.layer->bias, outputs}, 0, bias.data());
  for (size_t i = 0; i < chosen.size(); ++i) {
    float* const row = again.out.floats(i);
    const float unit = std::scalbn(1.0f, exponents[i]);
    for (int j = 0; j < outputs; ++j) row[j] = row[j] * unit + bias[j];
    kernel.linear.write_row(row, outputs, call.out.from(chosen[i]));
  }
}

// A few loud channels are the usual cause, and the floats of their slices are quick to read. Those
// products then act as the bias of the other slices, which get two planes. Returns whether that has
// resolved the token.
bool widen_loud_slices(const Kernel& kernel, const LinearCall& call, int64_t token,
                       Threads threads) {
  const Linear& layer = *call.layer;
  const CodedMatrix& codes = layer.codes;
  std::vector<float> x(codes.slices * kSlice), energies(codes.slices);
  kernel.sample_row({call.in, codes.inputs}, token, x.data());
  for (int slice = 0; slice < codes.slices; ++slice) {
    alignas(64) float scaled[kSlice];
    for (int c = 0; c < kSlice; ++c)
      scaled[c] = x[slice * kSlice + c] * codes.gains[slice * kSlice + c];
    energies[slice] = kernel.linear.dot(scaled, scaled, kSlice);
  }
  if (!std::isfinite(std::accumulate(energies.begin(), energies.end(), 0.0f))) return false;
  std::vector<float> sorted = energies;
  std::ranges::sort(sorted);
  const float usual = sorted[codes.slices - 1 - codes.slices / kSlicesForEachLoudOne];
  std::vector<int> loud;
  for (int slice = 0; slice < codes.slices; ++slice) {
    if (energies[slice] > kLoudEnergy * usual) loud.push_back(slice);
  }

  std::vector<float> memory;
  const Matrix exact = rows_in(memory, 1, codes.outputs);
  if (layer.bias)
    kernel.sample_row({layer.bias, static_cast<int>(codes.outputs)}, 0, memory.data());
  run_jobs(threads, loud.empty() ? 0 : ceil_div(codes.outputs, kFloatChunk), [&](int64_t chunk) {
    const int64_t first = chunk * kFloatChunk;
    const int outputs = std::min<int64_t>(kFloatChunk, codes.outputs - first);
    alignas(64) float sums[kFloatChunk];
    for (const int slice : loud) {
      kernel.linear.multiply_floats(&x[slice * kSlice], 1, layer.floats.from(first, slice * kSlice),
                                    std::min(kSlice, codes.inputs - slice * kSlice), outputs, sums);
      for (int j = 0; j < outputs; ++j) memory[first + j] += sums[j];
    }
  });
  for (const int slice : loud) std::fill_n(&x[slice * kSlice], kSlice, 0.0f);
  const Linear quiet{codes, {}, exact, layer.noise_limit, true};
  const Matrix rest{reinterpret_cast<char*>(x.data()), Dtype::kFloat32, 0, 4};
  const LinearCall again{&quiet, rest, call.out.from(token)};
  char unresolved;
  multiply(kernel, {&again, 1}, 1, threads, &unresolved);
  return !unresolved;
}

void widen(const Kernel& kernel, const LinearCall& call, std::span<const int64_t> chosen,
           Threads threads) {
  const CodedMatrix& codes = call.layer->codes;
  std::vector<float> memory;
  const Matrix rows = rows_in(memory, chosen.size(), codes.inputs);
  float largest[kWidenedAtOnce];
  for (size_t i = 0; i < chosen.size(); ++i) {
    largest[i] = kernel.sample_row({call.in, codes.inputs}, chosen[i], rows.floats(i));
  }
  if (!call.layer->floats) {
    return multiply_in_two_planes(kernel, call, rows, chosen, largest, threads);
  }
  run_jobs(threads, ceil_div(codes.outputs, kFloatChunk), [&](int64_t chunk) {
    const int64_t first = chunk * kFloatChunk;
    multiply_floats(kernel, call, rows, chosen, first,
                    std::min<int64_t>(kFloatChunk, codes.outputs - first));
  });
}

// A choice among the highest outputs would turn a small error into another answer.
void refine_highest(const Kernel& kernel, const LinearCall& call, int64_t token) {
  const CodedMatrix& codes = call.layer->codes;
  thread_local std::vector<float> inputs, outputs;
  const Matrix row = rows_in(inputs, 1, codes.inputs);
  float* const logits = rows_in(outputs, 1, codes.outputs).floats(0);
  kernel.sample_row({call.in, codes.inputs}, token, row.floats(0));
  kernel.sample_row({call.out, static_cast<int>(codes.outputs)}, token, logits);

  std::vector<std::pair<float, int64_t>> heap(kExactLogits, {-kNoLimit, -1});
  float lowest = -kNoLimit;
  for (int64_t j = 0; j < codes.outputs; ++j) {
    if (!(logits[j] > lowest)) continue;
    std::pop_heap(heap.begin(), heap.end(), std::greater());
    heap.back() = {logits[j], j};
    std::push_heap(heap.begin(), heap.end(), std::greater());
    lowest = heap.front().first;
  }
  for (const auto& [_, output] : heap) {
    if (output >= 0) multiply_floats(kernel, call, row, {&token, 1}, output, 1);
  }
}

}  // namespace

void run_linear_tile(const Kernel& kernel, std::span<LinearCall> calls, int tokens,
                     Threads threads) {
  std::vector<char> unresolved(calls.size() * tokens);
  multiply(kernel, calls, tokens, threads, unresolved.data());

  std::vector<int64_t> chosen;
  for (size_t index = 0; index < calls.size(); ++index) {
    LinearCall& call = calls[index];
    chosen.clear();
    for (int64_t token = 0; token < tokens; ++token) {
      if (unresolved[index * tokens + token]) chosen.push_back(token);
    }
    call.widened = chosen.size();
    if (call.layer->floats && !call.layer->is_head()) {
      std::erase_if(chosen, [&](int64_t x) { return widen_loud_slices(kernel, call, x, threads); });
    }
    for (size_t i = 0; i < chosen.size(); i += kWidenedAtOnce) {
      widen(kernel, call, {&chosen[i], std::min<size_t>(kWidenedAtOnce, chosen.size() - i)},
            threads);
    }
    if (call.layer->is_head() && call.layer->floats) {
      run_jobs(threads, tokens, [&](int64_t token) { refine_highest(kernel, call, token); });
    }
  }
}

int64_t run_linear(const Kernel& kernel, const LinearCall& call, int64_t tokens, Threads threads) {
  std::atomic<int64_t> widened = 0;
  run_tiles(threads, tokens, call.layer->weights(), [&](int64_t first, int count, Threads own) {
    LinearCall tile{call.layer, call.in.from(first), call.out.from(first)};
    run_linear_tile(kernel, {&tile, 1}, count, own);
    widened += tile.widened;
  });
  return widened;
}

bool suits_own_tiles(Threads threads, int64_t tokens, int64_t weights) {
  // With fewer tokens each, or more weights, threads that read all the weights would wait for them.
  constexpr int64_t kFewestTokensPerThread = 24, kMostWeights = 1 << 24;
  return tokens >= kFewestTokensPerThread * threads.members() && weights <= kMostWeights;
}

void run_tiles(Threads threads, int64_t tokens, int64_t weights,
               Callback<int64_t, int, Threads> job) {
  // The first keeps a tile's floats in its thread's cache; the second bounds the scratch memory.
  constexpr int64_t kOwnTile = 96, kSharedTile = 288;
  constexpr int kRegisterTile = 6;
  const int64_t members = threads.members();
  const bool is_own = suits_own_tiles(threads, tokens, weights);
  const int64_t tiles =
      is_own ? ceil_div(tokens, kOwnTile * members) * members : ceil_div(tokens, kSharedTile);
  const auto run_one = [&](int64_t index) {
    const auto start = [&](int64_t i) {
      return std::min(tokens, ceil_div(tokens, kRegisterTile) * i / tiles * kRegisterTile);
    };
    job(start(index), start(index + 1) - start(index), is_own ? Threads{} : threads);
  };
  if (is_own) run_jobs(threads, tiles, run_one);
  for (int64_t index = 0; !is_own && index < tiles; ++index) run_one(index);
}

}  // namespace attn8
