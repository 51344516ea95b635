#include "core/stage.h"

#include <algorithm>
#include <atomic>
#include <stdexcept>

#include "core/buffer.h"
#include "core/direct.h"
#include "core/float_mode.h"
#include "core/schedule.h"
#include "core/two_masks.h"

namespace attn8 {
namespace {

// Under this many floats, a second thread costs more than it saves.
constexpr int64_t kFewestFloatsToShare = 1 << 13;
// Lets a step read or write a whole vector past its end, and keeps rows out of one cache set.
constexpr int kSpareFloats = 3 * kRowAlign;

// Short sequences go together, up to about so many tokens.
constexpr int64_t kTokensPerTask = 192, kSharedTokens = 2048;
// A thread keeps this much of the sequences' rows for its next call.
constexpr int64_t kMostKeptBytes = 16 << 20;

bool is_attention(const Step& step) { return step.op == Op::kAttend; }

void require(bool holds) {
  if (!holds) throw std::invalid_argument("a step of a fused block is out of bounds");
}

}  // namespace

struct Stage::Call {
  std::span<const Array> arrays;
  const TokenTensor* tensors;
  int64_t batch, tokens;
  std::span<const Precision> precisions;
  std::span<std::atomic<int64_t>> widened;
};

// Consecutive tokens of the flattened batch, with their rows in each area but the thread's.
struct Stage::Tile {
  const Call& call;
  int64_t first, count;
  std::array<float*, kAreas> rows;
};

Stage::Stage(const Kernel& kernel, std::vector<Step> steps, std::array<int, kAreas> sizes,
             std::vector<Linear> layers, std::vector<Matrix> weights)
    : kernel_(kernel),
      steps_(std::move(steps)),
      layers_(std::move(layers)),
      weights_(std::move(weights)) {
  for (int area = 0; area < kAreas; ++area) {
    require(sizes[area] >= 0);
    sizes_[area] = sizes[area] ? round_up(sizes[area], kRowAlign) + kSpareFloats : 0;
  }
  for (const Step& step : steps_) {
    const auto holds = [&](const Place& x, int64_t width) {
      require(x.area >= 0 && x.area < kAreas);
      require(x.offset >= 0 && x.group_stride >= 0 && x.stride >= 0);
      require(x.stride <= 1 || step.op == Op::kCopy);
      if (x.stride > 1 && width > 0) width = (width - 1) * x.stride + 1;
      require(x.offset + int64_t{step.groups - 1} * x.group_stride + width <= sizes[x.area]);
    };
    require(step.op >= Op::kLinear && step.op < Op::kCount && step.groups > 0 && step.width > 0);
    require(step.index >= 0);
    if (step.op == Op::kLinear) {
      require(step.index < std::ssize(layers_));
      require(step.out.area != kOfThread && step.a.area != kOfThread);
      holds(step.a, layers_[step.index].codes.inputs);
      holds(step.out, layers_[step.index].codes.outputs);
      continue;
    }
    if (step.op == Op::kAttend) {
      const int key_heads = step.attention.key_heads;
      require(step.attention.masks <= 2);
      require(key_heads > 0 && step.out.area == kOfSequence && step.a.area == kOfSequence);
      holds(step.out, step.width), holds(step.a, step.width);
      for (const Place& x : {step.b, step.c}) {
        require(step.attention.has_tensors ||
                (x.area == kOfSequence && x.offset >= 0 && x.group_stride >= 0 &&
                 x.offset + int64_t{key_heads - 1} * x.group_stride + step.width <=
                     sizes[kOfSequence]));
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

Matrix Stage::rows_at(const Tile& tile, const Place& place) const {
  return {reinterpret_cast<char*>(tile.rows[place.area] + place.offset), Dtype::kFloat32,
          4 * int64_t{sizes_[place.area]}, 4};
}

void Stage::run_rows(const Tile& tile, Steps steps, int64_t first, int64_t last) const {
  const FloatMode mode(Subnormals::kFlush);
  thread_local Buffer<float> own;
  own.resize(sizes_[kOfThread] + kSpareFloats);
  StepContext context{
      {own.data(), own.data(), own.data()}, 0, 0, tile.call.tensors, weights_.data()};
  for (; !steps.empty() && steps[0].is_constant; steps = steps.subspan(1)) {
    kernel_.run_steps(steps.data(), 1, context);
  }
  for (int64_t row = first; row < last; ++row) {
    for (const Area area : {kOfTile, kOfSequence})
      context.areas[area] = tile.rows[area] + row * sizes_[area];
    context.batch = (tile.first + row) / tile.call.tokens;
    context.token = (tile.first + row) % tile.call.tokens;
    kernel_.run_steps(steps.data(), steps.size(), context);
  }
}

void Stage::attend(const Tile& tile, const Step& step, const Precision* precision,
                   Threads threads) const {
  const int64_t tokens = tile.call.tokens, batch = tile.count / tokens;
  const auto heads_at = [&](const Place& place, int heads) {
    const Matrix rows = rows_at(tile, place);
    return Array{rows.data,
                 Dtype::kFloat32,
                 {batch, heads, tokens, step.width},
                 {tokens * rows.row_stride, 4 * int64_t{place.group_stride}, rows.row_stride, 4},
                 true};
  };
  const auto given = [&](int index) {
    require(index >= 0 && index < std::ssize(tile.call.arrays));
    Array x = tile.call.arrays[index];
    require(x.shape[0] == 1 || x.shape[0] == tile.call.batch);
    x.data += tile.first / tokens * x.strides[0], x.shape[0] = std::min(x.shape[0], batch);
    return x;
  };
  const auto mask = [&](int index) {
    return precision ? without_repeated_rows(given(index)) : given(index);
  };
  const auto& own = step.attention;
  Problem problem;
  problem.kernel = &kernel_;
  problem.query.values = heads_at(step.a, step.groups);
  problem.key.values = own.has_tensors ? given(step.index) : heads_at(step.b, own.key_heads);
  problem.value.values = own.has_tensors ? given(step.index + 1) : heads_at(step.c, own.key_heads);
  problem.scale = step.number;
  problem.mask = own.masks ? mask(own.mask) : Array{};
  if (precision) problem.precision = *precision;
  problem.right = own.is_causal ? 0 : kUnbounded;
  problem.sequences = split_sequences(problem, {}, {});
  check(problem);
  require(problem.value_width() == step.width);
  const Outputs outputs{heads_at(step.out, step.groups), {}};
  const Attend quantized = attn8::run;
  const Attend exact = [](const Problem& x, const Outputs& to, Threads on) {
    run_direct(x, to, on);
  };
  const Attend chosen = precision ? quantized : exact;
  if (own.masks < 2) return chosen(problem, outputs, threads);
  attend_with_two_masks(problem, mask(own.mask + 1), outputs, chosen, threads);
}

void Stage::run_tile(const Tile& tile, Steps steps, Threads threads) const {
  std::vector<LinearCall> calls;
  for (auto first = steps.begin(), last = first; first < steps.end(); first = last) {
    if (first->op != Op::kLinear) {
      int64_t floats = 0;
      for (; last < steps.end() && last->op != Op::kLinear; ++last) {
        floats += tile.count * last->groups * last->width;
      }
      const int64_t parts =
          floats < kFewestFloatsToShare ? 1 : std::min<int64_t>(tile.count, threads.members());
      run_jobs(threads, parts, [&](int64_t part, int) {
        run_rows(tile, {first, last}, tile.count * part / parts, tile.count * (part + 1) / parts);
      });
      continue;
    }
    // Layers that read one input cannot depend on each other.
    calls.clear();
    for (; last < steps.end() && last->op == Op::kLinear && last->a.area == first->a.area &&
           last->a.offset == first->a.offset;
         ++last) {
      calls.push_back({&layers_[last->index], rows_at(tile, last->a), rows_at(tile, last->out)});
    }
    run_linear_tile(kernel_, calls, tile.count, threads);
    for (size_t i = 0; i < calls.size(); ++i) tile.call.widened[first[i].index] += calls[i].widened;
  }
}

int64_t Stage::weights_of(Steps steps) const {
  int64_t weights = 0;
  for (const Step& step : steps)
    weights += step.op == Op::kLinear ? layers_[step.index].weights() : 0;
  return weights;
}

void Stage::run_sequences(const Call& call, int64_t first_item, int64_t items,
                          Threads threads) const {
  thread_local Buffer<float> own_rows;
  own_rows.resize(items * call.tokens * sizes_[kOfSequence]);
  const Tile all{
      call, first_item * call.tokens, items * call.tokens, {nullptr, nullptr, own_rows.data()}};
  const Precision* precision = call.precisions.data();
  for (auto first = steps_.begin();; ++first) {
    const Steps steps(first, std::find_if(first, steps_.end(), is_attention));
    run_tiles(threads, all.count, weights_of(steps), [&](int64_t start, int count, Threads own) {
      thread_local Buffer<float> rows;
      rows.resize(int64_t{count} * sizes_[kOfTile]);
      float* const of_sequence = all.rows[kOfSequence] + start * sizes_[kOfSequence];
      run_tile({call, all.first + start, count, {rows.data(), nullptr, of_sequence}}, steps, own);
    });
    if ((first += steps.size()) == steps_.end()) break;
    attend(all, *first, call.precisions.empty() ? nullptr : precision++, threads);
  }
  if (own_rows.bytes() > kMostKeptBytes) own_rows.release();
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
                                std::span<const Precision> precisions, Threads threads) const {
  const int64_t attentions = std::ranges::count_if(steps_, is_attention);
  require(precisions.empty() || std::ssize(precisions) == attentions);
  const std::vector<TokenTensor> tensors = token_tensors(arrays, batch, tokens);
  std::vector<std::atomic<int64_t>> widened(layers_.size());
  const Call call{arrays, tensors.data(), batch, tokens, precisions, widened};
  const int64_t members = threads.members();
  // A thread that takes whole sequences keeps their keys in its cache, and waits for no other.
  const bool is_own = attentions > 0 && (batch >= 4 * members || batch % members == 0) &&
                      suits_own_tiles(threads, batch * tokens, weights_of(steps_));
  const int64_t wanted = !attentions ? 1
                         : is_own    ? ceil_div(batch * tokens, kTokensPerTask * members) * members
                                     : ceil_div(batch * tokens, kSharedTokens);
  const int64_t parts = std::min(batch, wanted);
  const auto run_part = [&](int64_t part, Threads own) {
    const int64_t first = batch * part / parts;
    run_sequences(call, first, batch * (part + 1) / parts - first, own);
  };
  if (is_own) run_tasks(threads, parts, run_part);
  for (int64_t part = 0; !is_own && part < parts; ++part) run_part(part, threads);
  return {widened.begin(), widened.end()};
}

}  // namespace attn8
