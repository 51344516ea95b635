#include "core/weights.h"

#include <bit>
#include <cstring>
#include <numeric>
#include <stdexcept>
#include <utility>
#include <vector>

#include "core/buffer.h"
#include "core/kernel.h"

namespace attn8 {
namespace {

static_assert(sizeof(WeightHeader) <= kHeaderBytes);

constexpr int kMostOutputs = 1 << 30;
constexpr int kMostInputs = 1 << 22;  // The roundings of more could overflow a sum.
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

CodedMatrix::CodedMatrix(char* data, int64_t bytes)
    : header(reinterpret_cast<WeightHeader*>(data)) {
  if (bytes < kHeaderBytes || reinterpret_cast<uintptr_t>(data) % 4 ||
      std::memcmp(header->magic, "attn8.w8", 8) || header->version != kFormatVersion ||
      (header->bits != 8 && header->bits != 4) || header->outputs < 1 || header->inputs < 1) {
    throw std::invalid_argument("these bytes are not an 8-bit weight of attn8");
  }
  if (header->outputs > kMostOutputs || header->inputs > kMostInputs) {
    throw std::invalid_argument("an 8-bit weight has at most 2^22 inputs and 2^30 outputs");
  }
  outputs = header->outputs, inputs = header->inputs, is_centred = header->centred;
  bits = header->bits, slices = ceil_div(inputs, kSlice), rotation = Rotation(slices);
  int64_t end = kHeaderBytes;
  const auto take = [&](int64_t size, bool of_inputs, bool of_outputs) {
    size *= (of_inputs ? padded_inputs() : 1) * (of_outputs ? ceil_div(outputs, kBand) * kBand : 1);
    return data + std::min(bytes, std::exchange(end, end + size / 8));
  };
#define ATTN8_PART(name, type, ...) name = reinterpret_cast<type*>(take(__VA_ARGS__));
#include "spec/weight_format.inc"
  if (bytes != end) {
    throw std::invalid_argument("an 8-bit weight has the wrong length for its shape");
  }
}

void encode_matrix(const Kernel& kernel, const Matrix& weights, const CodedMatrix& coded,
                   float stretch, Threads threads) {
  if (coded.bits != 8) throw std::invalid_argument("only calibration writes codes of 4 bits");
  run_jobs(threads, ceil_div(coded.outputs, kBand), [&](int64_t band) {
    float* const work = thread_work(coded);
    for (int64_t row = band * kBand; row < (band + 1) * kBand; ++row) {
      kernel.linear.encode_row(weights, coded, row, stretch, work);
    }
  });
  int live = 0;
  double noise = 0;
  for (int64_t row = 0; row < coded.outputs; ++row) {
    const double share = coded.steps[row] * coded.inverse_sizes[row];
    live += coded.inverse_sizes[row] != 0, noise += share * share;
  }
  coded.header->live_outputs = live, coded.header->noise = noise / std::max(1, live);
}

void decode_matrix(const Kernel& kernel, const CodedMatrix& coded, const int64_t* indices,
                   int64_t count, const Matrix& out, Threads threads) {
  run_jobs(threads, ceil_div(count, kRowsPerJob), [&](int64_t job) {
    float* const work = thread_work(coded);
    for (int64_t i = job * kRowsPerJob; i < std::min(count, (job + 1) * kRowsPerJob); ++i) {
      const int64_t row = indices ? indices[i] : i;
      if (row < 0 || row >= coded.outputs) throw std::out_of_range("index out of range");
      kernel.linear.decode_row(coded, row, out.from(i), work);
    }
  });
}

float* thread_work(const CodedMatrix& coded) {
  thread_local Buffer<float> row;
  row.resize(std::max(coded.row_room(), kFewestWorkFloats));
  return row.data();
}

uint64_t checksum(const char* data, int64_t bytes, Threads threads) {
  std::vector<uint64_t> parts(ceil_div(bytes, kBytesPerJob));
  run_jobs(threads, parts.size(), [&](int64_t job) {
    const int64_t first = job * kBytesPerJob;
    parts[job] = checksum_part(data + first, std::min(kBytesPerJob, bytes - first));
  });
  return std::accumulate(parts.begin(), parts.end(), uint64_t{1}, mix);
}

}  // namespace attn8
