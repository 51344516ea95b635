#include "core/kv_buffer.h"

#include <cstring>
#include <stdexcept>

namespace attn8 {
namespace {

constexpr int64_t kLeastRoom = 64;
constexpr int64_t kFewestBytesToShare = 1 << 18;

int64_t row_bytes(const Array& x) { return x.shape[3] * size_of(x.dtype); }

void require_alike(const Array& x, const Array& like, int64_t tokens) {
  const auto [batch, heads, _, width] = like.shape;
  if (x.shape != std::array{batch, heads, tokens, width} || x.dtype != like.dtype ||
      size_of(x.dtype) == 1 || (tokens > 0 && width > 1 && x.strides[3] != size_of(x.dtype))) {
    throw std::invalid_argument("keys and values must be floats of one shape, with dense rows");
  }
}

// Calls the job with each item and head.
void for_each_head(const Array& x, Threads threads, Callback<int64_t, int64_t> job) {
  const auto [batch, heads, tokens, _] = x.shape;
  if (batch * heads * tokens * row_bytes(x) < kFewestBytesToShare) threads = {};
  run_jobs(threads, tokens ? batch * heads : 0,
           [&](int64_t i) { job(i / x.shape[1], i % x.shape[1]); });
}

// The rows that the item holds itself.
void copy_head(const Array& from, const Array& to, int64_t item, int64_t head) {
  const Rows source = rows_of(from, item, head), target = rows_of(to, item, head);
  for (int64_t token = 0; token < from.shape[2]; ++token) {
    if (!target.holders || target.holders[token] == item)
      std::memcpy(target.row(token).data, source.row(token).data, row_bytes(from));
  }
}

bool repeats_previous(const Array& x, int64_t item) {
  for (int64_t head = 0; head < x.shape[1]; ++head) {
    const Matrix own = x.matrix(item, head), previous = x.matrix(item - 1, head);
    for (int64_t token = 0; token < x.shape[2]; ++token) {
      if (std::memcmp(own.at(token), previous.at(token), row_bytes(x))) return false;
    }
  }
  return true;
}

}  // namespace

KvBuffer::KvBuffer(const Array& keys, const Array& values, int64_t most_kept, Threads threads)
    : like_{.dtype = keys.dtype, .shape = keys.shape, .given = true}, most_kept_(most_kept) {
  const auto [batch, heads, tokens, width] = keys.shape;
  for (const Array* x : {&keys, &values}) require_alike(*x, like_, tokens);
  if (batch * heads * width == 0 || batch > INT32_MAX || most_kept < 1)
    throw std::invalid_argument("a cache needs items, heads and channels");
  std::vector<char> repeats(batch);
  run_jobs(threads, tokens ? batch - 1 : 0, [&](int64_t i) {
    repeats[i + 1] = repeats_previous(keys, i + 1) && repeats_previous(values, i + 1);
  });
  std::vector<int32_t> holders;
  for (int32_t item = 0, holder = 0; tokens && item < batch; ++item)
    holders.insert(holders.end(), tokens, holder = repeats[item] ? holder : item);
  Array shared[] = {keys, values};
  if (std::ranges::count(repeats, true)) {
    for (Array& x : shared) x.holders = holders.data(), x.holders_stride = tokens;
  }
  move_in(shared[0], shared[1], 0, threads);
}

void KvBuffer::move_in(const Array& keys, const Array& values, int64_t room, Threads threads) {
  const auto [batch, heads, tokens, _] = keys.shape;
  KvBuffer next = *this;
  next.start_ = 0, next.end_ = tokens;
  next.capacity_ = tokens + room + std::max(kLeastRoom, (tokens + room) / 4);
  next.memory_ = std::make_shared<Memory>();
  next.memory_->bytes.resize(2 * batch * heads * next.capacity_ * row_bytes(like_));
  for (int64_t item = 0; keys.holders && item < batch; ++item) {
    int32_t* const own = next.holders_of(item);
    const int32_t* const old = keys.holders + item * keys.holders_stride;
    for (int64_t token = 0; item > 0 && token < tokens; ++token) {
      if (old[token] == old[token - keys.holders_stride]) own[token] = own[token - next.capacity_];
    }
  }
  for_each_head(keys, threads, [&](int64_t item, int64_t head) {
    copy_head(keys, next.view(false, 0), item, head);
    copy_head(values, next.view(true, 0), item, head);
  });
  *this = next;
}

int32_t* KvBuffer::holders_of(int64_t item) const {
  std::vector<int32_t>& holders = memory_->holders;
  for (int32_t own = holders.size() / capacity_; own < like_.shape[0]; ++own)
    holders.insert(holders.end(), capacity_, own);
  return &holders[item * capacity_];
}

void KvBuffer::reserve(int64_t tokens, Threads threads) {
  if (end_ + tokens > capacity_) move_in(view(false, 0), view(true, 0), tokens, threads);
}

Array KvBuffer::view(bool of_values, int64_t reserved) const {
  Array x = like_;
  const int64_t row = row_bytes(x), head = capacity_ * row, item = x.shape[1] * head;
  x.data = memory_->bytes.data() + of_values * x.shape[0] * item + start_ * row;
  x.shape[2] = length() + reserved;
  x.strides = {item, head, row, size_of(x.dtype)};
  if (!memory_->holders.empty()) x.holders = holders_of(0) + start_, x.holders_stride = capacity_;
  return x;
}

void KvBuffer::append(int64_t tokens) {
  end_ = std::min(capacity_, end_ + tokens), appended_ += tokens;
  start_ = std::max(start_, end_ - most_kept_);
}

bool KvBuffer::reorder(const std::vector<int64_t>& order) {
  const int64_t batch = like_.shape[0];
  const auto is_an_item = [&](int64_t x) { return x >= 0 && x < batch; };
  if (std::ssize(order) != batch || !std::ranges::all_of(order, is_an_item)) return false;
  const std::vector<int32_t> before(holders_of(0), holders_of(0) + batch * capacity_);
  for (int64_t item = 0; item < batch; ++item)
    std::copy_n(&before[order[item] * capacity_], end_, holders_of(item));
  return true;
}

void KvBuffer::copy_to(const Array& keys, const Array& values, Threads threads) const {
  for (const Array* x : {&keys, &values}) require_alike(*x, like_, length());
  for_each_head(keys, threads, [&](int64_t item, int64_t head) {
    copy_head(view(false, 0), keys, item, head);
    copy_head(view(true, 0), values, item, head);
  });
}

}  // namespace attn8
