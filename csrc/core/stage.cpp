#include "core/stage.h"

#include <algorithm>
#include <stdexcept>

#include "core/buffer.h"
#include "core/direct.h"
#include "core/float_mode.h"

namespace attn8 {
namespace {

// Under this many floats, a second thread costs more than it saves.
constexpr int64_t kFewestFloatsToShare = 1 << 13;
// Lets a step read or write a whole vector past its end, and keeps rows out of one cache set.
constexpr int kSpareFloats = 3 * kRowAlign;

void require(bool holds) {
  if (!holds) throw std::invalid_argument("a step of a fused block is out of bounds");
}

}  // namespace

// Consecutive tokens of the flattened batch, with their rows.
struct Stage::Tile {
  std::span<const Array> arrays;
  const TokenTensor* tensors;
  int64_t tokens_per_item, first, count;
  float* rows;
};

Stage::Stage(const Kernel& kernel, std::vector<Step> steps, std::array<int, kAreas> sizes,
             std::vector<Linear> layers, std::vector<Matrix> weights)
    : kernel_(kernel),
      steps_(std::move(steps)),
      sizes_{round_up(sizes[0], kRowAlign) + kSpareFloats, sizes[1] + kSpareFloats},
      layers_(std::move(layers)),
      weights_(std::move(weights)) {
  require(sizes[0] >= 0 && sizes[1] >= 0);
  for (const Step& step : steps_) {
    const auto holds = [&](const Place& x, int64_t width) {
      require(x.area >= 0 && x.area < kAreas);
      require(x.offset >= 0 && x.group_stride >= 0);
      require(x.offset + int64_t{step.groups - 1} * x.group_stride + width <= sizes[x.area]);
    };
    require(step.op >= Op::kLinear && step.op < Op::kCount && step.groups > 0 && step.width > 0);
    require(step.index >= 0);
    if (step.op == Op::kLinear) {
      require(step.index < std::ssize(layers_) && step.out.area + step.a.area == kOfToken);
      holds(step.a, layers_[step.index].codes.inputs);
      holds(step.out, layers_[step.index].codes.outputs);
      continue;
    }
    if (step.op == Op::kAttend) {
      const int key_heads = step.attention.key_heads;
      require(key_heads > 0 && step.out.area + step.a.area == kOfToken);
      holds(step.out, step.width), holds(step.a, step.width);
      for (const Place& x : {step.b, step.c}) {
        require(
            step.attention.has_tensors ||
            (x.area == kOfToken && x.offset >= 0 && x.group_stride >= 0 &&
             x.offset + int64_t{key_heads - 1} * x.group_stride + step.width <= sizes[kOfToken]));
      }
      continue;
    }
    const bool is_binary = step.op >= Op::kAdd;
    holds(step.out, step.op == Op::kStore || step.op == Op::kAppend ? 0
                    : step.op == Op::kMean                          ? 1
                                                                    : step.width);
    holds(step.a, step.op < Op::kStore || step.op == Op::kFill ? 0
                  : is_binary && !step.a.stride                ? 1
                                                               : step.width);
    holds(step.b, !is_binary ? 0 : step.a.stride && !step.b.stride ? 1 : step.width);
    require(step.op != Op::kLoadWeight || step.index < std::ssize(weights_));
  }
}

void Stage::run_rows(const Tile& tile, int first_step, int last_step, int64_t first,
                     int64_t last) const {
  const FloatMode mode(Subnormals::kFlush);
  thread_local Buffer<float> own;
  own.resize(sizes_[kOfThread]);
  StepContext context{{tile.rows, own.data()}, 0, 0, tile.tensors, weights_.data()};
  for (; first_step < last_step && steps_[first_step].is_constant; ++first_step) {
    kernel_.run_steps(&steps_[first_step], 1, context);
  }
  for (int64_t row = first; row < last; ++row) {
    context.areas[kOfToken] = tile.rows + row * sizes_[kOfToken];
    context.batch = (tile.first + row) / tile.tokens_per_item;
    context.token = (tile.first + row) % tile.tokens_per_item;
    kernel_.run_steps(steps_.data() + first_step, last_step - first_step, context);
  }
}

void Stage::attend(const Tile& tile, const Step& step, Threads threads) const {
  const int64_t tokens = tile.tokens_per_item, batch = tile.count / tokens;
  const int64_t row = 4 * int64_t{sizes_[kOfToken]};
  const auto heads_at = [&](const Place& place, int heads) {
    return Array{reinterpret_cast<char*>(tile.rows + place.offset),
                 Dtype::kFloat32,
                 {batch, heads, tokens, step.width},
                 {tokens * row, 4 * int64_t{place.group_stride}, row, 4},
                 true};
  };
  const auto given = [&](int index) {
    require(index >= 0 && index < std::ssize(tile.arrays));
    return tile.arrays[index];
  };
  const auto& own = step.attention;
  Problem problem;
  problem.kernel = &kernel_;
  problem.query.values = heads_at(step.a, step.groups);
  problem.key.values = own.has_tensors ? given(step.index) : heads_at(step.b, own.key_heads);
  problem.value.values = own.has_tensors ? given(step.index + 1) : heads_at(step.c, own.key_heads);
  problem.scale = step.number;
  problem.mask = own.has_mask ? given(own.mask) : Array{};
  problem.right = own.is_causal ? 0 : kUnbounded;
  problem.sequences = split_sequences(problem, {}, {});
  check(problem);
  require(problem.value_width() == step.width);
  run_direct(problem, {heads_at(step.out, step.groups), {}}, threads);
}

void Stage::run_tile(const Tile& tile, std::span<std::atomic<int64_t>> widened,
                     Threads threads) const {
  const auto rows_at = [&](const Place& place) {
    return Matrix{reinterpret_cast<char*>(tile.rows + place.offset), Dtype::kFloat32,
                  4 * int64_t{sizes_[kOfToken]}, 4};
  };
  std::vector<LinearCall> calls;
  for (int first = 0, last = first; first < std::ssize(steps_); first = last) {
    if (steps_[first].op == Op::kAttend) {
      attend(tile, steps_[last++], threads);
      continue;
    }
    if (steps_[first].op != Op::kLinear) {
      int64_t floats = 0;
      for (; last < std::ssize(steps_) && steps_[last].op > Op::kAttend; ++last) {
        floats += tile.count * steps_[last].groups * steps_[last].width;
      }
      const int64_t parts =
          floats < kFewestFloatsToShare ? 1 : std::min<int64_t>(tile.count, threads.members());
      run_jobs(threads, parts, [&](int64_t part, int) {
        run_rows(tile, first, last, tile.count * part / parts, tile.count * (part + 1) / parts);
      });
      continue;
    }
    // Layers that read one input cannot depend on each other.
    calls.clear();
    for (; last < std::ssize(steps_) && steps_[last].op == Op::kLinear &&
           steps_[last].a.offset == steps_[first].a.offset;
         ++last) {
      const Step& step = steps_[last];
      calls.push_back({&layers_[step.index], rows_at(step.a), rows_at(step.out)});
    }
    run_linear_tile(kernel_, calls, tile.count, threads);
    for (int i = first; i < last; ++i) widened[steps_[i].index] += calls[i - first].widened;
  }
}

std::vector<TokenTensor> Stage::token_tensors(std::span<const Array> arrays, int64_t batch,
                                              int64_t tokens) const {
  std::vector<TokenTensor> tensors(arrays.size());
  for (const Step& step : steps_) {
    if (step.op != Op::kLoad && step.op != Op::kStore && step.op != Op::kAppend) continue;
    require(step.index < std::ssize(arrays));
    const Array& x = arrays[step.index];
    const bool is_read = step.op == Op::kLoad;
    const int64_t earlier = x.shape[2] - tokens;
    if (size_of(x.dtype) == 1 || !x.data || (step.op == Op::kAppend ? earlier < 0 : earlier != 0) ||
        x.shape[1] != step.groups || x.shape[3] != step.width ||
        (x.shape[0] != batch && !(is_read && x.shape[0] == 1)) ||
        !(is_read || step.width == 1 || x.strides[3] == size_of(x.dtype))) {
      throw std::invalid_argument("a tensor does not fit its fused block");
    }
    tensors[step.index] = {x.matrix(0, 0, earlier), x.strides[0], x.strides[1]};
  }
  return tensors;
}

std::vector<int64_t> Stage::run(std::span<const Array> arrays, int64_t batch, int64_t tokens,
                                Threads threads) const {
  const std::vector<TokenTensor> tensors = token_tensors(arrays, batch, tokens);
  std::vector<std::atomic<int64_t>> widened(layers_.size());
  const auto run_one = [&](int64_t first, int count, Threads own) {
    thread_local Buffer<float> rows;
    rows.resize(int64_t{count} * sizes_[kOfToken]);
    run_tile({arrays, tensors.data(), tokens, first, count, rows.data()}, widened, own);
  };
  if (std::ranges::count(steps_, Op::kAttend, &Step::op) > 0) {
    run_one(0, batch * tokens, threads);
  } else {
    int64_t weights = 0;
    for (const Linear& layer : layers_) weights += layer.weights();
    run_tiles(threads, batch * tokens, weights, run_one);
  }
  return {widened.begin(), widened.end()};
}

}  // namespace attn8
