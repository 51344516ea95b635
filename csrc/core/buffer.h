// Aligned memory that is reused rather than cleared.
#pragma once

#include <cstdint>
#include <memory>
#include <new>

namespace attn8 {

template <class T>
class Buffer {
 public:
  // Leaves the contents unspecified.
  void resize(int64_t count) {
    if (count <= capacity_) return;
    release();
    data_.reset(static_cast<T*>(::operator new(count * sizeof(T), kAlignment)));
    capacity_ = count;
  }

  void release() {
    data_.reset();
    capacity_ = 0;
  }

  T* data() const { return data_.get(); }
  int64_t bytes() const { return capacity_ * sizeof(T); }

 private:
  static constexpr std::align_val_t kAlignment{64};
  struct Free {
    void operator()(T* data) const { ::operator delete(data, kAlignment); }
  };

  std::unique_ptr<T, Free> data_;
  int64_t capacity_ = 0;
};

}  // namespace attn8
