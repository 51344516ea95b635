// Memory that ends at a page which faults.
#pragma once

#include <cstddef>

#if defined(_WIN32)
#include <windows.h>

inline size_t page_size() { return 4096; }
inline void* map(size_t size) {
  return VirtualAlloc(nullptr, size, MEM_COMMIT | MEM_RESERVE, PAGE_READWRITE);
}
inline void unmap(void* base, size_t) { VirtualFree(base, 0, MEM_RELEASE); }
inline void forbid(void* page) { VirtualAlloc(page, page_size(), MEM_COMMIT, PAGE_NOACCESS); }
#else
#include <sys/mman.h>
#include <unistd.h>

inline size_t page_size() { return getpagesize(); }
inline void* map(size_t size) {
  return mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
}
inline void unmap(void* base, size_t size) { munmap(base, size); }
inline void forbid(void* page) { mprotect(page, page_size(), PROT_NONE); }
#endif

template <class T>
class Guarded {
 public:
  explicit Guarded(size_t count) {
    const size_t page = page_size(), bytes = count * sizeof(T);
    size_ = (bytes + page - 1) / page * page + page;
    base_ = static_cast<char*>(map(size_));
    forbid(base_ + size_ - page);
    data = reinterpret_cast<T*>(base_ + size_ - page - bytes);
  }
  Guarded(const Guarded&) = delete;
  ~Guarded() { unmap(base_, size_); }

  T* data;

 private:
  char* base_;
  size_t size_;
};
