// What keeps a stage's steps inside their areas and their tensors.
#include <algorithm>
#include <stdexcept>

#include "core/stage.h"

namespace attn8 {
namespace {

void require(bool holds) {
  if (!holds) throw std::invalid_argument("a step of a fused block is out of bounds");
}

bool has_floats(const Array& x) { return x.data && size_of(x.dtype) > 1; }

bool fits_rows(const Step& step, const Array& x, const StageCall& call) {
  const auto [batch, groups, tokens, width] = x.shape;
  const bool is_read = step.op == Op::kLoad;
  return has_floats(x) && groups == step.groups && width == step.width &&
         (step.op == Op::kAppend ? tokens >= call.tokens : tokens == call.tokens && !x.holders) &&
         (batch == call.batch || (is_read && batch == 1)) &&
         (is_read || width == 1 || x.strides[3] == size_of(x.dtype));
}

bool fits_attention(const Step& step, const StageCall& call, bool is_exact) {
  const auto& own = step.attention;
  const int64_t keys = own.has_tensors ? call.arrays[step.index].shape[2] : call.tokens;
  for (const Array& x : call.arrays.subspan(step.index, 2 * own.has_tensors)) {
    const std::array<int64_t, 4> wanted{call.batch, own.key_heads, keys, step.width};
    if (!has_floats(x) || x.shape != wanted || (x.holders && !is_exact)) return false;
  }
  const std::array<int64_t, 4> scores{call.batch, step.groups, call.tokens, keys};
  for (const Array& mask : call.arrays.subspan(own.mask, own.masks)) {
    if (!mask.data || mask.holders) return false;
    for (int axis = 0; axis < 4; ++axis) {
      if (mask.shape[axis] != 1 && mask.shape[axis] != scores[axis]) return false;
    }
  }
  return true;
}

}  // namespace

void Stage::check_bounds(std::array<int, kAreas> sizes) const {
  require(std::ranges::min(sizes) >= 0);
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
      require(step.attention.masks <= 2 && step.attention.mask >= 0);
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

bool Stage::fits(const StageCall& call) const {
  require(call.batch > 0 && call.tokens > 0);
  require(call.precisions.empty() || std::ssize(call.precisions) == attentions_);
  const int64_t arrays = call.arrays.size();
  int attention = 0;
  return std::ranges::all_of(with_tensors_, [&](const Step& step) {
    if (step.op != Op::kAttend) {
      require(step.index < arrays);
      return fits_rows(step, call.arrays[step.index], call);
    }
    const auto& own = step.attention;
    require(step.index + 2 * own.has_tensors <= arrays && own.mask + own.masks <= arrays);
    return fits_attention(step, call, call.precisions.empty() || !call.precisions[attention++]);
  });
}

}  // namespace attn8
