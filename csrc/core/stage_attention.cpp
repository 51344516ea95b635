// A stage's steps of attention.
#include <algorithm>

#include "core/direct.h"
#include "core/schedule.h"
#include "core/stage.h"
#include "core/two_masks.h"

namespace attn8 {
namespace {

bool has_keys_of_previous(const Array& keys, int64_t item) {
  if (!keys.holders) return false;
  const int32_t* const own = keys.holders + item * keys.holders_stride;
  // From the end, where beams differ.
  const auto last = std::make_reverse_iterator(own + keys.shape[2]);
  return std::equal(last, last + keys.shape[2], last + keys.holders_stride);
}

Array with_items_as_rows(Array x) {
  std::swap(x.shape[0], x.shape[2]), std::swap(x.strides[0], x.strides[2]);
  return x;
}

}  // namespace

void Stage::attend(const Tile& tile, const Step& step, const Precision* precision,
                   Threads threads) const {
  const auto& own = step.attention;
  const Spans& spans = tile.call.spans;
  const std::span<const Array> arrays = tile.call.arrays;
  // Beams with one set of keys become the queries of one item, which reads them once.
  const auto is_beam = [&](int64_t item) {
    return own.has_tensors && tile.call.tokens == 1 && !own.is_causal &&
           has_keys_of_previous(arrays[step.index], item) &&
           has_keys_of_previous(arrays[step.index + 1], item);
  };
  const int64_t end = spans.item_at(tile.first + tile.count);
  for (int64_t item = spans.item_at(tile.first), last; item < end; item = last) {
    const Span span = spans[item];
    const bool are_beams = item + 1 < end && is_beam(item + 1);
    const auto is_alike = [&](int64_t other) {
      if (are_beams) return is_beam(other);
      return spans[other].first == span.first && spans[other].count == span.count;
    };
    for (last = item + 1 + are_beams; last < end && is_alike(last);) ++last;
    const int64_t items = last - item;

    const auto heads_at = [&](const Place& place, int heads) {
      const Matrix rows = rows_at(tile, place).from(span.row - tile.first);
      const int64_t head_stride = 4 * int64_t{place.group_stride};
      const Array x{rows.data,
                    Dtype::kFloat32,
                    {items, heads, span.count, step.width},
                    {span.count * rows.row_stride, head_stride, rows.row_stride, 4},
                    true};
      return are_beams ? with_items_as_rows(x) : x;
    };
    const auto keys_at = [&](int index, const Place& place) {
      if (!own.has_tensors) return heads_at(place, own.key_heads);
      return arrays[index].narrowed(0, item, are_beams ? 1 : items);
    };
    const auto mask_at = [&](int index) {
      Array x = arrays[index].narrowed(0, item, items).narrowed(2, span.first, span.count);
      if (!own.has_tensors) x = x.narrowed(3, span.first, span.count);
      return are_beams ? with_items_as_rows(x) : precision ? without_repeated_rows(x) : x;
    };
    Problem problem;
    problem.kernel = &kernel_;
    problem.query.values = heads_at(step.a, step.groups);
    problem.key.values = keys_at(step.index, step.b);
    problem.value.values = keys_at(step.index + 1, step.c);
    problem.scale = step.number;
    if (own.masks) problem.mask = mask_at(own.mask);
    if (precision) problem.precision = *precision;
    problem.right = own.is_causal ? 0 : kUnbounded;
    problem.sequences = split_sequences(problem, {}, {});
    check(problem);
    const Outputs outputs{heads_at(step.out, step.groups), {}};
    const Attend quantized = attn8::run;
    const Attend exact = [](const Problem& x, const Outputs& to, Threads on) {
      run_direct(x, to, on);
    };
    const Attend chosen = precision ? quantized : exact;
    if (own.masks < 2) {
      chosen(problem, outputs, threads);
    } else {
      attend_with_two_masks(problem, mask_at(own.mask + 1), outputs, chosen, threads);
    }
  }
}

}  // namespace attn8
