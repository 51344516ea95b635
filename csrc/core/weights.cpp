#include "core/weights.h"

#include <bit>
#include <cstring>
#include <numeric>
#include <stdexcept>
#include <vector>

#include "core/kernel.h"

namespace attn8 {
namespace {

struct Header {
  char magic[8];
  int32_t version, outputs, inputs, transposed, centred, live_outputs, unused[8];
};
static_assert(sizeof(Header) == 64);

constexpr int kVersion = 1, kMostRows = 1 << 30;
constexpr int kRowsPerJob = 64;
constexpr int64_t kBytesPerJob = 1 << 17;

// Each step is a bijection of the state, so no single change can cancel.
uint64_t mix(uint64_t state, uint64_t word) {
  return std::rotl(state ^ word, 29) * 0x9e3779b97f4a7c15;
}

uint64_t checksum_part(const char* data, int64_t bytes) {
  uint64_t states[8] = {}, words[8];
  for (; bytes > 0; bytes -= sizeof words, data += sizeof words) {
    if (bytes >= int64_t{sizeof words}) {
      std::memcpy(words, data, sizeof words);
    } else {
      std::memcpy(std::memset(words, 0, sizeof words), data, bytes);
    }
    for (int i = 0; i < 8; ++i) states[i] = mix(states[i], words[i]);
  }
  return std::accumulate(states, states + 8, uint64_t{1}, mix);
}

}  // namespace

CodedMatrix::CodedMatrix(char* data, int64_t bytes) {
  Header* const header = reinterpret_cast<Header*>(data);
  if (bytes < int64_t{sizeof(Header)} || reinterpret_cast<uintptr_t>(data) % 4 ||
      std::memcmp(header->magic, "attn8.w8", 8) || header->version != kVersion ||
      header->outputs < 1 || header->inputs < 1 || header->outputs > kMostRows ||
      header->inputs > kMostRows) {
    throw std::invalid_argument("these bytes are not an 8-bit weight of attn8");
  }
  outputs = header->outputs, inputs = header->inputs, slices = ceil_div(inputs, kSlice);
  const int64_t band_count = ceil_div(outputs, kBand), padded = int64_t{slices} * kSlice;
  const int64_t per_slice = round_up(slices, 16);
  const int64_t floats = 2 * padded + 2 * per_slice + band_count * kBand;
  if (bytes != int64_t{sizeof(Header)} + 4 * (floats + band_count * slices * kBandSliceWords)) {
    throw std::invalid_argument("an 8-bit weight has the wrong length for its shape");
  }
  gains = reinterpret_cast<float*>(header + 1);
  centre = header->centred ? gains + padded : nullptr;
  noise_of_steps = gains + 2 * padded;
  noise_of_norms = noise_of_steps + per_slice;
  inverse_sizes = noise_of_norms + per_slice;
  live_outputs = &header->live_outputs;
  bands = reinterpret_cast<int32_t*>(gains + floats);
}

void encode_matrix(const Kernel& kernel, const Matrix& weights, const CodedMatrix& coded,
                   float stretch, Threads threads) {
  const int64_t bands = ceil_div(coded.outputs, kBand), stride = 2 * coded.slices;
  std::vector<float> noise(bands * stride);
  run_jobs(threads, bands, [&](int64_t band, int) {
    kernel.linear.encode_band(weights, coded, band, stretch, &noise[band * stride]);
  });
  *coded.live_outputs = std::count_if(coded.inverse_sizes, coded.inverse_sizes + coded.outputs,
                                      [](float x) { return x != 0; });
  for (int i = 0; i < stride; ++i) {
    double sum = 0;
    for (int64_t band = 0; band < bands; ++band) sum += noise[band * stride + i];
    // Rounding to a step adds a variance of step^2 / 12 to each term of a dot product.
    float* const to = i % 2 ? coded.noise_of_norms : coded.noise_of_steps;
    to[i / 2] = sum / 12 / std::max(1, *coded.live_outputs);
  }
}

void decode_matrix(const Kernel& kernel, const CodedMatrix& coded, const int64_t* indices,
                   int64_t count, const Matrix& out, Threads threads) {
  run_jobs(threads, ceil_div(count, kRowsPerJob), [&](int64_t job, int) {
    const int64_t first = job * kRowsPerJob;
    const int size = std::min<int64_t>(kRowsPerJob, count - first);
    int64_t rows[kRowsPerJob];
    for (int i = 0; i < size; ++i) {
      rows[i] = indices ? indices[first + i] : first + i;
      if (rows[i] < 0 || rows[i] >= coded.outputs) throw std::out_of_range("index out of range");
    }
    kernel.linear.decode_rows(coded, rows, size, out.from(first));
  });
}

uint64_t checksum(const char* data, int64_t bytes, Threads threads) {
  std::vector<uint64_t> parts(ceil_div(bytes, kBytesPerJob));
  run_jobs(threads, parts.size(), [&](int64_t job, int) {
    const int64_t first = job * kBytesPerJob;
    parts[job] = checksum_part(data + first, std::min(kBytesPerJob, bytes - first));
  });
  return std::accumulate(parts.begin(), parts.end(), uint64_t{1}, mix);
}

}  // namespace attn8
