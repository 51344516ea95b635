#include "core/linear.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <utility>
#include <vector>

#include "core/buffer.h"
#include "core/float_mode.h"

namespace attn8 {
namespace {

// Tiles that do not divide among the threads are cut into this many parts for each.
constexpr int kPartsPerThread = 4;
// In smaller layers, one long run of weights for each thread gains more than balance would.
constexpr int64_t kFewestWeightsToCut = 1 << 22;
// Under this many products, a second thread costs more than it saves.
constexpr int64_t kFewestProductsToShare = 1 << 15;
constexpr int kWidenedAtOnce = 32;
// A slice is loud if it has this many times the energy of most, of which there must be enough.
constexpr float kLoudEnergy = 4;
constexpr int kSlicesForEachLoudOne = 4;
constexpr int kExactLogits = 64;
// The packer writes whole vectors, and a matrix unit reads whole tiles.
constexpr int kSpareItems = 32;
constexpr float kNoLimit = std::numeric_limits<float>::infinity();

// What a thread keeps of the tile that it is multiplying.
struct PackedTile {
  void pack(const Kernel&, const Linear&, const Matrix& in, int count);

  TokenTile tokens;
  float offsets[kTile], signal_gains[kTile];
  // What its signal must reach. Zero where none is needed; infinite where none will do.
  float least_signal[kTile];
  Buffer<int32_t> memory;
  Buffer<float> row;
};

void PackedTile::pack(const Kernel& kernel, const Linear& layer, const Matrix& in, int count) {
  const CodedMatrix& codes = layer.codes;
  const int planes = 1 + layer.has_two_planes;
  const int64_t items = int64_t{codes.slices} * planes * count + kSpareItems;
  memory.resize(items * (kSliceWords + 3));
  int32_t* const rest = memory.data() + items * kSliceWords;
  const auto floats = [&](int part) { return reinterpret_cast<float*>(rest + part * items); };
  tokens = {in, count, planes, {memory.data(), floats(0), rest + items, floats(2)}};
  kernel.linear.pack(codes, tokens);

  float noise[kTile] = {};
  for (int slice = 0; slice < codes.slices; ++slice) {
    const float* const steps = floats(0) + ((slice + int64_t{1}) * planes - 1) * count;
    const float* const norms = floats(2) + int64_t{slice} * planes * count;
    const float of_steps = codes.noise_of_steps[slice], of_norms = codes.noise_of_norms[slice];
    for (int i = 0; i < count; ++i)
      noise[i] += steps[i] * steps[i] * of_steps + norms[i] * of_norms;
  }
  for (int i = 0; i < count; ++i) {
    const bool is_judged = noise[i] > 0 && noise[i] < kNoLimit && layer.noise_limit < kNoLimit;
    signal_gains[i] = is_judged ? layer.noise_limit * std::sqrt(kSignalAtTheLimit / noise[i]) : 0;
    least_signal[i] = is_judged ? float{kSignalAtTheLimit} * *codes.live_outputs : 0;
    if (!(noise[i] < kNoLimit)) least_signal[i] = kNoLimit;
    offsets[i] = 0;
    if (codes.centre) {
      const int padded = round_up(codes.inputs, kRowAlign);
      row.resize(padded);
      kernel.sample_row({.stored = in, .width = codes.inputs}, i, row.data());
      offsets[i] = kernel.linear.dot(row.data(), codes.centre, padded);
    }
  }
}

// Writes the outputs, and for each token whether 8 bits have left it unresolved.
void multiply(const Kernel& kernel, std::span<const LinearCall> calls, int64_t tokens,
              Threads threads, std::vector<char>& unresolved) {
  const int64_t tiles = ceil_div(tokens, kTile), members = threads.members();
  // A thread packs the tile that it multiplies, so the codes never leave its cache. The last tiles
  // are shared, and packed by each thread that takes a part.
  const int64_t all = tiles * calls.size();
  const int64_t whole = members == 1 ? all : tiles <= members ? 0 : all - members;
  const int64_t shared = all - whole;
  const CodedMatrix& first_codes = calls[0].layer->codes;
  const bool is_small =
      shared > 1 || first_codes.outputs * first_codes.inputs < kFewestWeightsToCut;
  const int64_t parts = members * (tiles == 1 && is_small ? 1 : kPartsPerThread);
  struct alignas(64) Part {
    int64_t signals[kTile];
    float least_signal[kTile];
  };
  thread_local Buffer<Part> own_parts;
  own_parts.resize(shared * parts);
  Part* const results = own_parts.data();
  std::vector<int64_t> packed(members, -1);
  const auto judge = [&](int64_t index, const Part* first, int64_t count) {
    const int64_t start = index % tiles * kTile;
    for (int i = 0; i < std::min<int64_t>(kTile, tokens - start); ++i) {
      int64_t signal = 0;
      for (const Part& part : std::span(first, count)) signal += part.signals[i];
      unresolved[index / tiles * tokens + start + i] = !(signal >= first->least_signal[i]);
    }
  };

  run_jobs(threads, whole + shared * parts, [&](int64_t job, int member) {
    const int64_t shares = job < whole ? 1 : parts;
    const int64_t index = job < whole ? job : whole + (job - whole) / parts;
    const int64_t part = job < whole ? 0 : (job - whole) % parts, start = index % tiles * kTile;
    const LinearCall& call = calls[index / tiles];
    const Linear& layer = *call.layer;
    const int count = std::min<int64_t>(kTile, tokens - start);
    thread_local PackedTile tile;
    if (std::exchange(packed[member], index) != index) {
      tile.pack(kernel, layer, call.in.from(start), count);
    }
    Part own, &result = job < whole ? own : results[job - whole];
    std::fill_n(result.signals, count, 0);
    std::copy_n(tile.least_signal, count, result.least_signal);
    const int64_t outputs = layer.codes.outputs, strips = ceil_div(outputs, kMaxStrip);
    const FloatMode mode(Subnormals::kFlush);
    kernel.claim_registers();
    kernel.linear.multiply({&layer.codes, &tile.tokens, strips * part / shares * kMaxStrip,
                            std::min(outputs, strips * (part + 1) / shares * kMaxStrip), layer.bias,
                            tile.offsets, tile.signal_gains, result.signals, call.out.from(start)});
    kernel.release_registers();
    if (job < whole) judge(index, &own, 1);
  });
  for (int64_t i = 0; i < shared; ++i) judge(whole + i, results + i * parts, parts);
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
  std::vector<char> ignored(chosen.size());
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
  run_jobs(threads, loud.empty() ? 0 : ceil_div(codes.outputs, kFloatChunk),
           [&](int64_t chunk, int) {
             const int64_t first = chunk * kFloatChunk;
             const int outputs = std::min<int64_t>(kFloatChunk, codes.outputs - first);
             alignas(64) float sums[kFloatChunk];
             for (const int slice : loud) {
               kernel.linear.multiply_floats(
                   &x[slice * kSlice], 1, layer.floats.from(first, slice * kSlice),
                   std::min(kSlice, codes.inputs - slice * kSlice), outputs, sums);
               for (int j = 0; j < outputs; ++j) memory[first + j] += sums[j];
             }
           });
  for (const int slice : loud) std::fill_n(&x[slice * kSlice], kSlice, 0.0f);
  const Linear quiet{codes, {}, exact, layer.noise_limit, true};
  const Matrix rest{reinterpret_cast<char*>(x.data()), Dtype::kFloat32, 0, 4};
  const LinearCall again{&quiet, rest, call.out.from(token)};
  std::vector<char> unresolved(1);
  multiply(kernel, {&again, 1}, 1, threads, unresolved);
  return !unresolved[0];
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
  run_jobs(threads, ceil_div(codes.outputs, kFloatChunk), [&](int64_t chunk, int) {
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

void run_linear(const Kernel& kernel, std::span<LinearCall> calls, int64_t tokens,
                Threads threads) {
  int64_t weights = 0;
  for (const LinearCall& call : calls)
    weights += call.layer->codes.outputs * call.layer->codes.inputs;
  if (tokens * weights < kFewestProductsToShare) threads.count = 1;
  std::vector<char> unresolved(calls.size() * tokens);
  multiply(kernel, calls, tokens, threads, unresolved);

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
      run_jobs(threads, tokens, [&](int64_t token, int) { refine_highest(kernel, call, token); });
    }
  }
}

}  // namespace attn8
