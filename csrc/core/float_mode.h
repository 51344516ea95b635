// Sets how this thread treats subnormal floats, for one scope.
#pragma once

#if defined(__SSE__)
#include <xmmintrin.h>
#endif

namespace attn8 {

enum class Subnormals { kKeep, kFlush };

// Softmax underflows all the time, and x86 takes a hundred cycles for each subnormal result.
// Setting the mode either way also keeps results from depending on the thread that computed them.
class FloatMode {
 public:
#if defined(__SSE__)
  explicit FloatMode(Subnormals subnormals) : saved_(_mm_getcsr()) {
    constexpr unsigned kDefault = 0x1f80, kFlushBits = 0x8040;
    _mm_setcsr(subnormals == Subnormals::kFlush ? kDefault | kFlushBits : kDefault);
  }
  ~FloatMode() { _mm_setcsr(saved_); }

 private:
  unsigned saved_;
#else
  explicit FloatMode(Subnormals) {}
#endif
};

}  // namespace attn8
