#include "core/spans.h"

#include <algorithm>
#include <bit>

namespace attn8 {
namespace {

// Masks hide a key with the lowest number of their type, and that of float16 is just below this.
constexpr float kHiddenBias = -65000;

// Whether each of up to a tile of keys is seen by some query of some head.
KeyBits seen_keys(const Kernel& kernel, const Array& mask, int64_t item, int64_t first, int keys) {
  const int64_t rows = mask.strides[2] ? mask.shape[2] : 1;
  KeyBits seen = 0, bits[kMaxStrip];
  for (int64_t head = 0; head < (mask.strides[1] ? mask.shape[1] : 1); ++head) {
    // From the last query back: in a causal mask, that one sees every key.
    for (int64_t end = rows; end > 0 && seen != first_bits(keys); end -= kMaxStrip) {
      const int count = std::min<int64_t>(kMaxStrip, end);
      const Matrix corner = mask.matrix(item, head).from(end - count, first);
      kernel.read_visible(corner, count, keys, kHiddenBias, bits);
      for (int i = 0; i < count; ++i) seen |= bits[i];
    }
  }
  return seen;
}

}  // namespace

Spans::Spans(int64_t batch, int64_t tokens) : spans_(batch + 1, {0, tokens}) { number_rows(); }

Spans::Spans(const Kernel& kernel, int64_t batch, int64_t tokens, const Array& mask)
    : Spans(batch, tokens) {
  const int64_t earlier = mask.shape[3] - tokens;
  for (int64_t item = 0; earlier >= 0 && item < batch; ++item) {
    int64_t first = tokens, end = 0;
    for (int64_t start = 0; start < tokens; start += kTile) {
      const int keys = std::min<int64_t>(kTile, tokens - start);
      if (const KeyBits seen = seen_keys(kernel, mask, item, earlier + start, keys)) {
        first = std::min<int64_t>(first, start + std::countr_zero(seen));
        end = start + std::bit_width(seen);
      }
    }
    if (first < end) spans_[item] = {first, end - first};
  }
  number_rows();
}

void Spans::number_rows() {
  for (size_t item = 1; item < spans_.size(); ++item)
    spans_[item].row = spans_[item - 1].row + spans_[item - 1].count;
}

int64_t Spans::item_at(int64_t row) const {
  return std::ranges::upper_bound(spans_, row, {}, &Span::row) - spans_.begin() - 1;
}

}  // namespace attn8
