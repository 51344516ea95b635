#include "core/two_masks.h"

#include <cfloat>
#include <stdexcept>

#include "core/buffer.h"

namespace attn8 {
namespace {

constexpr int64_t kFloatsPerJob = 1 << 16;
constexpr int kRowsAhead = 4;  // A bias comes from memory.

Array part_of(const Array& x, int64_t item, int64_t first_head, int64_t heads) {
  return x.narrowed(0, item, 1).narrowed(1, first_head, heads);
}

// Each row has room for whole vectors, and so has `other`.
void join(const Kernel& kernel, const Matrix& bias, const Matrix& mask, int64_t rows, int keys,
          const Matrix& out, float* other) {
  for (int64_t row = 0; row < rows; ++row) {
    float* const joined = out.floats(row);
    for (int key = 0; row + kRowsAhead < rows && key < keys; key += kRowAlign)
      __builtin_prefetch(bias.at(row + kRowsAhead, key), 0, 2);
    kernel.sample_row({bias, keys}, row, joined);
    if (row == 0 || mask.row_stride != 0) kernel.sample_row({mask, keys}, row, other);
    if (mask.dtype == Dtype::kBool) {
      for (int key = 0; key < keys; ++key) joined[key] = other[key] != 0 ? joined[key] : -FLT_MAX;
    } else {
      for (int key = 0; key < keys; ++key) joined[key] += other[key];
    }
  }
}

}  // namespace

void attend_with_two_masks(const Problem& problem, const Array& second, const Outputs& outputs,
                           Attend attend, Threads threads) {
  Problem with_second = problem;
  with_second.mask = second;
  check(with_second);
  if (problem.mask.dtype == Dtype::kBool) throw std::invalid_argument("a bias must be of floats");
  const int64_t batch = problem.query.values.shape[0], rows = problem.query.values.shape[2];
  const int64_t group = problem.group();
  const int keys = problem.key.tokens(), stride = round_up(keys, kRowAlign);
  const int64_t at_once = std::max<int64_t>(1, kFloatsPerJob / (group * rows * stride));
  const int64_t parts = ceil_div(problem.key_heads(), at_once);
  run_jobs(threads, batch * parts, [&](int64_t job) {
    const int64_t item = job / parts, first = job % parts * at_once;
    const int64_t key_heads = std::min(at_once, problem.key_heads() - first);
    const int64_t heads = key_heads * group;
    thread_local Buffer<float> memory;
    memory.resize((heads * rows + 1) * stride);
    Problem part = problem;
    part.query.values = part_of(problem.query.values, item, first * group, heads);
    part.key.values = part_of(problem.key.values, item, first, key_heads);
    part.value.values = part_of(problem.value.values, item, first, key_heads);
    part.mask = {reinterpret_cast<char*>(memory.data() + stride),
                 Dtype::kFloat32,
                 {1, heads, rows, keys},
                 {0, 4 * rows * stride, 4 * int64_t{stride}, 4},
                 true};
    part.sequences = split_sequences(part, {}, {});
    for (int64_t head = 0; head < heads; ++head) {
      const int64_t own = first * group + head;
      join(*problem.kernel, problem.mask.matrix(item, own), second.matrix(item, own), rows, keys,
           part.mask.matrix(0, head), memory.data());
    }
    attend(part, {part_of(outputs.out, item, first * group, heads), {}}, {});
  });
}

}  // namespace attn8
