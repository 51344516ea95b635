// Checks a kernel's integer products against plain arithmetic: exactly, at extreme codes, at every
// tail length, and against guard pages.
#include "products.h"

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstring>
#include <random>
#include <string_view>

#include "guarded.h"
#include "isa/registry.h"

namespace attn8 {
namespace {

// How a kernel's codes differ from the portable one's.
struct Codes {
  int bytes, across_low, across_high, down_high;
  bool transposed_squares;
};

Codes codes_of(std::string_view name, bool wide) {
  if (wide) return {2, -8191, 8191, 4095, false};
  // The most at which 32 terms fit 16 bits.
  if (name == "avx2" || name == "avx512") return {1, 0, 32, 31, false};
  if (name == "neon_dotprod") return {1, -127, 127, 127, false};
  return {1, 0, 255, 127, name == "amx"};
}

// [word][row], or that with each square of 16 transposed.
struct Operand {
  Operand(int words, int stride, int bytes, bool squares)
      : memory(round_up(words, squares ? 16 : 1) * stride),
        stride(stride),
        bytes(bytes),
        squares(squares) {}

  void set(int row, int term, int code) {
    int word = term * bytes / 4;
    if (squares) {
      const int swap = (word ^ row) & 15;
      word ^= swap, row ^= swap;
    }
    std::memcpy(reinterpret_cast<char*>(memory.data + word * stride + row) + term * bytes % 4,
                &code, bytes);
  }

  Guarded<int32_t> memory;
  int stride, bytes;
  bool squares;
};

// Fills both operands, and returns their products [row][lane].
std::vector<float> fill(Operand& across, Operand& down, const Codes& codes, int rows, int terms,
                        int pattern) {
  static std::minstd_rand random;
  const auto draw = [&](int low, int high, bool top) {
    return pattern == 0 ? low + int(random() % (high - low + 1)) : top ? high : low;
  };
  std::vector<int64_t> sums(rows * across.stride);
  std::vector<int> lanes(across.stride);
  for (int t = 0; t < terms; ++t) {
    for (int i = 0; i < across.stride; ++i)
      across.set(i, t, lanes[i] = draw(codes.across_low, codes.across_high, true));
    for (int r = 0; r < rows; ++r) {
      const int code = draw(-codes.down_high, codes.down_high, pattern == 1);
      down.set(r, t, code);
      for (int i = 0; i < across.stride; ++i) sums[r * across.stride + i] += code * lanes[i];
    }
  }
  return {sums.begin(), sums.end()};
}

bool scores_match(const Kernel& kernel, Codes codes, int width, int keys, int pattern) {
  const ScoreKernel& format = kernel.scores[codes.bytes - 1];
  if (codes.bytes == 2) codes.down_high = std::min(4095, 262000 / width);
  const int words = ceil_div(width, format.terms_per_word);
  Operand queries(words, kernel.strip, codes.bytes, false),
      down(words, kTile, codes.bytes, codes.transposed_squares);
  const std::vector<float> want = fill(queries, down, codes, keys, width, pattern);
  std::vector<float> ones(kTile, 1), zeros(kTile);
  std::vector<int32_t> starts(kTile * kMaxWidth / kRun);
  Scores scores;
  scores.keys = keys;
  format.multiply({ones.data(), nullptr, queries.memory.data},
                  {ones.data(), starts.data(), down.memory.data}, width, zeros.data(), nullptr,
                  scores);
  return std::equal(want.begin(), want.end(), scores.values);
}

bool values_match(const Kernel& kernel, const Codes& codes, int width, int keys, int pattern) {
  const ValueKernel& format = kernel.values[codes.bytes - 1];
  const int stride = round_up(width, kRowAlign), words = keys / format.terms_per_word;
  Operand across(words, kernel.strip, codes.bytes, false),
      down(words, stride, codes.bytes, codes.transposed_squares);
  const std::vector<float> want = fill(across, down, codes, width, keys, pattern);
  Weights weights;
  std::fill(std::begin(weights.words), std::end(weights.words), -1);
  std::copy_n(across.memory.data, words * kernel.strip, weights.words);
  std::fill_n(weights.steps, kMaxStrip, 1.0f);
  weights.keys = keys;
  std::vector<float> ones(stride, 1);
  Guarded<float> sums(stride * kernel.strip);
  RunningRows rows{{}, {}, {}, sums.data, width};
  format.accumulate(weights, {nullptr, ones.data(), down.memory.data}, rows);
  return std::equal(want.begin(), want.end(), sums.data);
}

}  // namespace

int check_products(const std::string& name) {
  const Kernel& kernel = find_kernel(name);
  int failures = 0;
  kernel.claim_registers();
  for (bool wide : {false, true}) {
    const Codes codes = codes_of(name, wide);
    for (int width = 1; width <= kMaxWidth; width += width < 136 ? 1 : 47) {
      for (int pattern = 0; pattern < 3; ++pattern) {
        const int keys = kKeyAlign * (1 + (width + width / 8 + 3 * pattern) % (kTile / kKeyAlign));
        if (scores_match(kernel, codes, width, keys, pattern) &&
            values_match(kernel, codes, width, keys, pattern)) {
          continue;
        }
        std::printf("%d bits, width %d, %d keys, pattern %d\n", 8 * codes.bytes, width, keys,
                    pattern);
        ++failures;
      }
    }
  }
  kernel.release_registers();
  return failures;
}

}  // namespace attn8
