#include "core/threads.h"

#include <atomic>
#include <exception>
#include <stdexcept>

#include "core/float_mode.h"

namespace attn8 {
namespace {

// The host splits a range statically, so it only starts the members; they take jobs from here.
struct Queue {
  const Job& job;
  const int64_t count;
  std::atomic<int64_t> next = 0;
  std::atomic<bool> failed = false;
  std::exception_ptr failure = nullptr;
};

void drain(int64_t member, int64_t, void* context) {
  Queue& queue = *static_cast<Queue*>(context);
  const FloatMode mode(Subnormals::kKeep);
  try {
    for (int64_t index; !queue.failed && (index = queue.next++) < queue.count;) {
      queue.job(index, static_cast<int>(member));
    }
  } catch (...) {
    if (!queue.failed.exchange(true)) queue.failure = std::current_exception();
  }
}

}  // namespace

void run_jobs(Threads threads, int64_t count, const Job& job) {
  Queue queue{job, count};
  const int64_t members = std::min<int64_t>(threads.members(), count);
  if (members <= 1) {
    drain(0, 1, &queue);
  } else if (threads.parallel_for(0, members, 1, drain, &queue) != 0) {
    throw std::runtime_error("torch could not run a parallel region");
  }
  if (queue.failure) std::rethrow_exception(queue.failure);
}

}  // namespace attn8
