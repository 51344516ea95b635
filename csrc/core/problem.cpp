#include "core/problem.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <stdexcept>
#include <string>

namespace attn8 {
namespace {

using Shape = std::array<int64_t, 4>;

std::string describe(const Shape& shape) {
  std::string text;
  for (int64_t size : shape) text += (text.empty() ? "(" : ", ") + std::to_string(size);
  return text + ")";
}

void require(bool holds, const char* message) {
  if (!holds) throw std::invalid_argument(message);
}

enum class Broadcast { kNo, kYes };

void require_shape(const char* name, const Array& array, const Shape& shape, Broadcast broadcast) {
  for (int axis = 0; axis < 4; ++axis) {
    if (array.shape[axis] == shape[axis]) continue;
    if (broadcast == Broadcast::kYes && array.shape[axis] == 1) continue;
    throw std::invalid_argument(std::string(name) + " has shape " + describe(array.shape) +
                                "; expected " + describe(shape));
  }
}

bool is_float(Dtype dtype) { return size_of(dtype) > 1; }

bool has_dense_rows(const Array& array) {
  return array.shape[3] <= 1 || array.strides[3] == size_of(array.dtype) || !array.data;
}

void check_operand(const Operand& operand, int64_t sequences, int64_t longest) {
  const Array& values = operand.values;
  require(values.shape[3] >= 1 && values.shape[3] <= kMaxWidth, "head sizes must be 1 to 512");
  require(values.dtype != Dtype::kBool, "query, key and value cannot be boolean");
  require(is_float(values.dtype) != operand.descale.given,
          "8-bit data, and no other, takes a descale");
  if (!operand.descale.given) return;
  require(operand.block >= 0 && operand.block <= kUnbounded, "block is out of range");
  require(operand.descale.dtype == Dtype::kFloat32, "descale must be float32");
  const int64_t needed =
      operand.block == kPerPackedToken ? values.shape[2] : ceil_div(longest, operand.block);
  const int64_t blocks = std::max(needed, operand.descale.shape[2]);
  require_shape("descale", operand.descale, {sequences, values.shape[1], blocks, 1},
                Broadcast::kYes);
}

void check_pages(const Operand& operand, bool is_key, size_t count) {
  const auto [batch, heads, _, width] = operand.values.shape;
  require(operand.pages && std::ssize(*operand.pages) == batch, "each batch item needs pages");
  for (const auto& pages : *operand.pages) {
    require(pages.size() == count, "all keys and values need the same number of pages");
    for (const Page* page : pages) {
      require(page->is_key == is_key && page->width == width && std::ssize(page->blocks) == heads,
              "a page does not match the open tokens");
    }
  }
}

void check_rope(const Problem& problem, int64_t longest) {
  const int64_t rotary_width = problem.cos.shape[3];
  require(rotary_width >= 2 && rotary_width % 2 == 0 && rotary_width <= problem.width(),
          "the rotary width must be even and at most the head size");
  require(problem.cos.shape[2] >= longest, "the rotary tables are shorter than the sequence");
  const int64_t sequences = problem.sequences.size();
  require_shape("cos", problem.cos, {sequences, 1, problem.cos.shape[2], rotary_width},
                Broadcast::kYes);
  require_shape("sin", problem.sin, problem.cos.shape, Broadcast::kNo);
  for (const Array* table : {&problem.cos, &problem.sin}) {
    require(table->dtype == Dtype::kFloat32 && has_dense_rows(*table),
            "the rotary tables must be float32 with contiguous rows");
  }
  for (const Sequence& sequence : problem.sequences) {
    require(problem.diagonal(sequence) >= 0, "a query would have a negative rotary position");
  }
}

void check_offsets(const std::vector<int64_t>& offsets, int64_t tokens) {
  require(offsets.front() == 0 && offsets.back() == tokens && std::ranges::is_sorted(offsets),
          "sequence offsets must rise from 0 to the number of tokens");
}

}  // namespace

std::vector<Sequence> split_sequences(const Problem& problem,
                                      const std::vector<int64_t>& query_offsets,
                                      const std::vector<int64_t>& key_offsets) {
  const Shape &query = problem.query.values.shape, &key = problem.key.values.shape;
  require(query_offsets.size() == key_offsets.size(), "queries and keys differ in sequence count");
  std::vector<Sequence> sequences;
  if (query_offsets.empty()) {
    sequences.reserve(query[0]);
    for (int64_t b = 0; b < query[0]; ++b)
      sequences.push_back({b, 0, query[2], 0, problem.key.tokens()});
    return sequences;
  }
  require(query[0] == 1 && !problem.mask.given, "packed sequences take a batch of 1 and no mask");
  check_offsets(query_offsets, query[2]);
  check_offsets(key_offsets, key[2]);
  for (size_t s = 0; s + 1 < query_offsets.size(); ++s) {
    sequences.push_back({static_cast<int64_t>(s), query_offsets[s],
                         query_offsets[s + 1] - query_offsets[s], key_offsets[s],
                         key_offsets[s + 1] - key_offsets[s]});
  }
  return sequences;
}

Array without_repeated_rows(const Array& mask) {
  const int64_t size = size_of(mask.dtype);
  if (!mask.data || mask.shape[1] != 1 || mask.strides[2] == 0 || mask.strides[3] != size)
    return mask;
  for (int64_t item = 0; item < mask.shape[0]; ++item) {
    const Matrix rows = mask.matrix(item, 0);
    for (int64_t row = 1; row < mask.shape[2]; ++row) {
      if (std::memcmp(rows.data, rows.at(row), mask.shape[3] * size)) return mask;
    }
  }
  Array first = mask;
  first.strides[2] = 0;
  return first;
}

Rows rows_of(const Array& x, int64_t item, int64_t head, int64_t first) {
  Rows rows{x.matrix(x.holders ? 0 : item, head, first), static_cast<int>(x.shape[3])};
  if (x.holders) rows.holders = x.holders + item * x.holders_stride + first;
  rows.item_stride = x.strides[0];
  return rows;
}

Rows rows_of(const Problem& problem, const Operand& operand, const Sequence& sequence,
             int64_t head) {
  const int64_t first = &operand == &problem.query ? sequence.first_query : sequence.first_key;
  Rows rows = rows_of(operand.values, sequence.index, head, first);
  const bool per_token = operand.block == kPerPackedToken;
  rows.descale = operand.descale.matrix(sequence.index, head, per_token ? first : 0);
  rows.block = per_token ? 1 : operand.block;
  rows.zero_point = operand.zero_point;
  if (&operand == &problem.value) return rows;
  const int64_t position = &operand == &problem.query ? problem.diagonal(sequence) : 0;
  rows.cos = problem.cos.matrix(sequence.index, 0, position);
  rows.sin = problem.sin.matrix(sequence.index, 0, position);
  rows.rotary_width = static_cast<int>(problem.cos.shape[3]);
  rows.interleaved = problem.interleaved;
  return rows;
}

void check(const Problem& problem) {
  const auto [batch, heads, queries, width] = problem.query.values.shape;
  const int64_t key_heads = problem.key_heads(), keys = problem.key.values.shape[2];
  require(key_heads >= 1 && heads % key_heads == 0, "key heads must divide query heads");
  require_shape("key", problem.key.values, {batch, key_heads, keys, width}, Broadcast::kNo);
  require_shape("value", problem.value.values,
                {batch, key_heads, keys, problem.value.values.shape[3]}, Broadcast::kNo);
  // An expanded tensor can be far longer than any memory. This keeps every size within 64 bits.
  if (1.0 * batch * heads * (1.0 + queries + keys) > 0x1p44) throw std::bad_alloc();

  int64_t most_queries = 0, most_keys = 0;
  for (const Sequence& sequence : problem.sequences) {
    most_queries = std::max(most_queries, sequence.queries);
    most_keys = std::max(most_keys, sequence.keys);
  }
  const int64_t sequences = problem.sequences.size();
  check_operand(problem.query, sequences, most_queries);
  check_operand(problem.key, sequences, most_keys);
  check_operand(problem.value, sequences, most_keys);
  if (problem.key.pages || problem.value.pages) {
    check_pages(problem.key, true, problem.key.page_count());
    check_pages(problem.value, false, problem.key.page_count());
  }

  const Schedule& schedule = problem.schedule;
  require(schedule.strips_per_job >= 0 && schedule.strips_per_job <= kMostStripsPerJob &&
              schedule.tiles_per_sweep >= 1,
          "the schedule is out of range");
  require(std::isfinite(problem.scale), "scale must be finite");
  require(problem.softcap >= 0 && std::isfinite(problem.softcap), "softcap must be positive");
  require(std::min(problem.left, problem.right) >= 0 &&
              std::max(problem.left, problem.right) <= kUnbounded,
          "the window is out of range");
  if (problem.mask.given) {
    require(is_float(problem.mask.dtype) || problem.mask.dtype == Dtype::kBool,
            "the mask must be boolean or float");
    require_shape("the mask", problem.mask, {batch, heads, queries, problem.key.tokens()},
                  Broadcast::kYes);
  }
  if (problem.sinks.given) {
    require(problem.sinks.dtype == Dtype::kFloat32, "sinks must be float32");
    require_shape("sinks", problem.sinks, {1, heads, 1, 1}, Broadcast::kNo);
  }
  require(problem.cos.given == problem.sin.given, "cos and sin come together");
  if (problem.cos.given) check_rope(problem, std::max(most_queries, most_keys));
}

void check(const Problem& problem, const Outputs& outputs) {
  Shape shape = problem.query.values.shape;
  shape[3] = problem.value_width();
  require_shape("the output", outputs.out, shape, Broadcast::kNo);
  require(is_float(outputs.out.dtype) && has_dense_rows(outputs.out),
          "the output must be float with contiguous rows");
  if (!outputs.lse.given) return;
  shape[3] = 1;
  require_shape("lse", outputs.lse, shape, Broadcast::kNo);
  require(outputs.lse.dtype == Dtype::kFloat32, "lse must be float32");
}

}  // namespace attn8
