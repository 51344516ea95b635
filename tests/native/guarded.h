// Memory that ends at a page which faults.
#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <cstddef>

template <class T>
class Guarded {
 public:
  explicit Guarded(size_t count) {
    const size_t page = getpagesize(), bytes = count * sizeof(T);
    size_ = (bytes + page - 1) / page * page + page;
    base_ = static_cast<char*>(
        mmap(nullptr, size_, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
    mprotect(base_ + size_ - page, page, PROT_NONE);
    data = reinterpret_cast<T*>(base_ + size_ - page - bytes);
  }
  Guarded(const Guarded&) = delete;
  ~Guarded() { munmap(base_, size_); }

  T* data;

 private:
  char* base_;
  size_t size_;
};
