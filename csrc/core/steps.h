// The steps of a fused block. Each works on one token at a time, in float32.
#pragma once

#include "core/rows.h"

namespace attn8 {

enum class Op {
#define ATTN8_OP(op, name) op,
#include "core/ops.inc"
#undef ATTN8_OP
  kCount,
};

// Each token of a tile has a row. What no linear layer touches lies in one row for each thread, and
// what attention touches or outlasts in a row for each token of the whole sequence.
enum Area { kOfTile, kOfThread, kOfSequence, kAreas };

// Some groups of floats, such as a token's heads. A stride of zero repeats, and only a copy takes
// one above one.
struct Place {
  int area, offset, group_stride, stride;
};

struct Step {
  Op op;
  int groups, width;
  int index;     // Of its layer, tensor or weight.
  float number;  // What it fills in, a norm's epsilon, or attention's scale.
  Place out, a, b, c;
  // Of attention, whose keys and values are the tensors from `index` on, or else `b` and `c`.
  struct {
    int key_heads, mask;
    bool has_tensors;
    uint8_t masks;  // From the tensor `mask` on. The first of two is a bias.
    bool is_causal;
  } attention;
  bool is_constant;  // The same for every token. These come first in a run of steps.
};

// [batch, token, column]. Strides are in bytes.
struct TokenTensor {
  Matrix first;
  int64_t batch_stride, head_stride;
};

// What a run of steps reads and writes for one token.
struct StepContext {
  float* areas[kAreas];
  int64_t batch, token;
  const TokenTensor* tensors;
  const Matrix* weights;
};

}  // namespace attn8
