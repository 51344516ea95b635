// One layer's keys and values, with room to grow. Beams share the tokens that they have in common.
#pragma once

#include <memory>

#include "core/buffer.h"
#include "core/problem.h"
#include "core/threads.h"

namespace attn8 {

// A copy is a view of the same memory, which it keeps alive.
class KvBuffer {
 public:
  // Copies them, and only once an item that is equal to the one before it. They may be empty.
  // Throws std::invalid_argument unless both are floats of one shape with dense rows.
  KvBuffer(const Array& keys, const Array& values, int64_t most_kept, Threads);

  int64_t length() const { return end_ - start_; }
  int64_t appended() const { return appended_; }

  // Makes room for new tokens, which each item writes to memory of its own.
  void reserve(int64_t tokens, Threads);
  // The keys or the values, followed by so many of the reserved places.
  Array view(bool of_values, int64_t reserved) const;
  // These now count. The oldest are dropped if there are then more than it keeps.
  void append(int64_t tokens);

  // Item i becomes what item order[i] was. No key moves. Returns false if it is no such order.
  bool reorder(const std::vector<int64_t>& order);

  void copy_to(const Array& keys, const Array& values, Threads) const;

 private:
  struct Memory {
    Buffer<char> bytes;            // [keys or values][item][head][capacity][width]
    std::vector<int32_t> holders;  // [item][capacity]. Empty while each item holds its own.
  };

  void move_in(const Array& keys, const Array& values, int64_t room, Threads);
  int32_t* holders_of(int64_t item) const;

  Array like_;
  int64_t most_kept_, capacity_ = 0, start_ = 0, end_ = 0, appended_ = 0;
  std::shared_ptr<Memory> memory_;
};

}  // namespace attn8
