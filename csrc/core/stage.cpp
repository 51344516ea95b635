#include "core/stage.h"

#include <algorithm>
#include <cstring>

#include "core/buffer.h"
#include "core/float_mode.h"

namespace attn8 {
namespace {

// Under this many floats, a second thread costs more than it saves.
constexpr int64_t kFewestFloatsToShare = 1 << 11;
// Lets a step read or write a whole vector past its end, and keeps rows out of one cache set.
constexpr int kSpareFloats = 3 * kRowAlign;

// Short sequences go together, up to about so many tokens.
constexpr int64_t kTokensPerTask = 192, kSharedTokens = 2048;
// A thread keeps this much of the sequences' rows for its next call.
constexpr int64_t kMostKeptBytes = 16 << 20;

bool is_attention(const Step& step) { return step.op == Op::kAttend; }

}  // namespace

Stage::Stage(const Kernel& kernel, std::vector<Step> steps, std::array<int, kAreas> sizes,
             std::vector<Linear> layers, std::vector<Matrix> weights)
    : kernel_(kernel),
      steps_(std::move(steps)),
      layers_(std::move(layers)),
      weights_(std::move(weights)) {
  check_bounds(sizes);
  for (int area = 0; area < kAreas; ++area)
    sizes_[area] = sizes[area] ? round_up(sizes[area], kRowAlign) + kSpareFloats : 0;
  for (const Step& step : steps_) {
    attentions_ += is_attention(step);
    if (step.op >= Op::kAttend && step.op <= Op::kAppend && step.op != Op::kLoadWeight)
      with_tensors_.push_back(step);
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
  const Spans& spans = tile.call.spans;
  context.batch = spans.item_at(tile.first + first);
  for (int64_t row = first; row < last; ++row) {
    for (const Area area : {kOfTile, kOfSequence})
      context.areas[area] = tile.rows[area] + row * sizes_[area];
    context.batch += tile.first + row == spans[context.batch + 1].row;
    context.token = spans[context.batch].first + tile.first + row - spans[context.batch].row;
    kernel_.run_steps(steps.data(), steps.size(), context);
  }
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
      run_jobs(threads, parts, [&](int64_t part) {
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
    for (size_t i = 0; i < calls.size(); ++i) {
      if (calls[i].widened) tile.call.widened[first[i].index] += calls[i].widened;
    }
  }
}

int64_t Stage::weights_of(Steps steps) const {
  int64_t weights = 0;
  for (const Step& step : steps)
    weights += step.op == Op::kLinear ? layers_[step.index].weights() : 0;
  return weights;
}

void Stage::fill_skipped(const Call& call, int64_t item) const {
  const Span span = call.spans[item];
  for (const Step& step : with_tensors_) {
    if (step.op != Op::kStore && step.op != Op::kAppend) continue;
    const TokenTensor& tensor = call.tensors[step.index];
    const int byte = step.op == Op::kStore ? 0xff : 0;  // A NaN in every type of float.
    for (int64_t token = 0; token < call.tokens; ++token) {
      if (token >= span.first && token < span.first + span.count) continue;
      char* const row = tensor.first.at(token) + item * tensor.batch_stride;
      for (int group = 0; group < step.groups; ++group) {
        std::memset(row + group * tensor.head_stride, byte,
                    step.width * size_of(tensor.first.dtype));
      }
    }
  }
}

void Stage::run_sequences(const Call& call, int64_t first_item, int64_t last_item,
                          Threads threads) const {
  if (first_item == last_item) return;
  for (int64_t item = first_item; item < last_item; ++item) {
    if (call.spans[item].count < call.tokens) fill_skipped(call, item);
  }
  const int64_t first_row = call.spans[first_item].row;
  const int64_t count = call.spans[last_item].row - first_row;
  thread_local Buffer<float> own_rows;
  own_rows.resize(count * sizes_[kOfSequence]);
  const Tile all{call, first_row, count, {nullptr, nullptr, own_rows.data()}};
  auto precision = call.precisions.begin();
  for (auto first = steps_.begin();; ++first) {
    const Steps steps(first, std::find_if(first, steps_.end(), is_attention));
    run_tiles(threads, all.count, weights_of(steps), [&](int64_t start, int count, Threads own) {
      thread_local Buffer<float> rows;
      rows.resize(int64_t{count} * sizes_[kOfTile]);
      float* const of_sequence = all.rows[kOfSequence] + start * sizes_[kOfSequence];
      run_tile({call, all.first + start, count, {rows.data(), nullptr, of_sequence}}, steps, own);
    });
    if ((first += steps.size()) == steps_.end()) break;
    const auto& own = call.precisions.empty() ? std::nullopt : *precision++;
    attend(all, *first, own ? &*own : nullptr, threads);
  }
  if (own_rows.bytes() > kMostKeptBytes) own_rows.release();
}

Spans Stage::spans_of(const StageCall& call) const {
  const Step* masked = nullptr;
  int among_tokens = 0;  // Steps of attention whose keys are the call's own tokens.
  for (const Step& step : with_tensors_) {
    const auto appends_keys = [&](const Step& x) {
      return x.op == Op::kAppend && x.index == step.index;
    };
    if (!call.skips_padding || !is_attention(step)) continue;
    if (step.attention.has_tensors && std::ranges::none_of(with_tensors_, appends_keys)) continue;
    ++among_tokens;
    if (step.attention.masks) masked = &step;
  }
  const bool has_diagonal = std::ranges::any_of(
      with_tensors_, [](const Step& x) { return is_attention(x) && x.attention.is_causal; });
  if (!masked || among_tokens > 1 || has_diagonal) return {call.batch, call.tokens};
  const Array& mask = call.arrays[masked->attention.mask + masked->attention.masks - 1];
  return {kernel_, call.batch, call.tokens, mask};
}

void Stage::run(const StageCall& given, std::atomic<int64_t>* widened, Threads threads) const {
  std::vector<TokenTensor> tensors(given.arrays.size());
  for (const Step& step : with_tensors_) {
    if (is_attention(step)) continue;
    const Array& x = given.arrays[step.index];
    tensors[step.index] = {x.matrix(0, 0, x.shape[2] - given.tokens), x.strides[0], x.strides[1]};
  }
  const Spans spans = spans_of(given);
  const Call call{given, tensors.data(), spans, widened};
  const int64_t members = threads.members(), batch = call.batch, rows = spans.rows();
  // A thread that takes whole sequences keeps their keys in its cache, and waits for no other.
  const bool is_own = attentions_ > 0 && (batch >= 4 * members || batch % members == 0) &&
                      suits_own_tiles(threads, rows, weights_of(steps_));
  const int64_t wanted = !attentions_ ? 1
                         : is_own     ? ceil_div(rows, kTokensPerTask * members) * members
                                      : ceil_div(rows, kSharedTokens);
  const int64_t parts = std::min(batch, wanted);
  const auto run_part = [&](int64_t part, Threads own) {
    run_sequences(call, spans.item_at(rows * part / parts),
                  spans.item_at(rows * (part + 1) / parts), own);
  };
  if (is_own) run_tasks(threads, parts, run_part);
  for (int64_t part = 0; !is_own && part < parts; ++part) run_part(part, threads);
}

}  // namespace attn8
