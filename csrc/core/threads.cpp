#include "core/threads.h"

#include <atomic>
#include <exception>
#include <optional>
#include <stdexcept>
#include <thread>
#include <utility>
#include <vector>

#include "core/float_mode.h"

namespace attn8 {
namespace {

// The first exception of some jobs, after which the others are not started.
class Failure {
 public:
  void run(const Job& job, int64_t index) {
    const FloatMode mode(Subnormals::kKeep);
    try {
      if (!has_failed_) job(index);
    } catch (...) {
      if (!has_failed_.exchange(true)) first_ = std::current_exception();
    }
  }

  void rethrow() {
    if (!has_failed_) return;
    has_failed_ = false;
    std::rethrow_exception(std::exchange(first_, nullptr));
  }

 private:
  std::atomic<bool> has_failed_ = false;
  std::exception_ptr first_;
};

// Calls the body with the first member of each thread. The calling thread's is zero.
void start_members(Threads threads, int64_t members, Job body) {
  const auto start = [](int64_t first, int64_t, void* own) { (*static_cast<Job*>(own))(first); };
  if (threads.parallel_for(0, members, 1, start, &body) != 0)
    throw std::runtime_error("torch could not run a parallel region");
}

// Spins for some microseconds, and then lets others have the core, which they may be sharing.
class Backoff {
 public:
  void wait() {
    if (++turns_ > kSpins) return std::this_thread::yield();
#if defined(__SSE__)
    _mm_pause();
#elif defined(__aarch64__)
    asm volatile("isb");
#endif
  }

 private:
  static constexpr int64_t kSpins = 1024;
  int64_t turns_ = 0;
};

}  // namespace

// All in one cache line, since a short job takes no longer than moving a few lines between cores.
class alignas(64) Post {
 public:
  void run(int64_t count, Job job) {
    job_ = job, count_ = count;
    helped_.store(0, std::memory_order_relaxed);
    unclaimed_.store(count - 1, std::memory_order_release);
    int64_t own = 0;
    for (int64_t index = 0; index < count; index = claim(), ++own) failure_.run(job, index);
    for (Backoff backoff; helped_ + own < count;) backoff.wait();
    failure_.rethrow();
  }

  // Returns whether there was a job. Its owner waits for it, and so leaves all else as it is.
  bool help() {
    const int64_t index = claim();
    if (index == kNone) return false;
    failure_.run(*job_, index);
    ++helped_;
    return true;
  }

 private:
  static constexpr int64_t kNone = INT64_MAX;

  int64_t claim() {
    const int64_t left = unclaimed_ > 0 ? unclaimed_-- : 0;
    return left > 0 ? count_ - left : kNone;
  }

  std::optional<Job> job_;
  int64_t count_ = 0;
  std::atomic<int64_t> unclaimed_ = 0, helped_ = 0;
  Failure failure_;
};

void run_jobs(Threads threads, int64_t count, Job job) {
  if (threads.post && count > 1) return threads.post->run(count, job);
  Failure failure;
  const int64_t members = std::min<int64_t>(threads.members(), count);
  for (int64_t index = 0; members == 1 && index < count; ++index) failure.run(job, index);
  if (members > 1) {
    // The host splits a range statically, so it only starts the members; they take jobs from here.
    std::atomic<int64_t> next = 0;
    start_members(threads, members, [&](int64_t) {
      for (int64_t index; (index = next++) < count;) failure.run(job, index);
    });
  }
  failure.rethrow();
}

void run_tasks(Threads threads, int64_t count, Callback<int64_t, Threads> task) {
  std::vector<Post> posts(threads.members());
  // The host may run the members one after another, so none waits for a task that has not begun.
  std::atomic<int64_t> next = 0, running = 0;
  run_jobs(threads, posts.size(), [&](int64_t own) {
    ++running;
    try {
      for (int64_t index; (index = next++) < count;) task(index, {.post = &posts[own]});
    } catch (...) {
      next = count;
      --running;
      throw;
    }
    for (--running; running > 0; std::this_thread::yield()) {
      for (Post& post : posts) {
        while (post.help()) continue;
      }
    }
  });
}

void keep_together(Threads threads, Callback<Threads> body) {
  if (threads.members() == 1) return body(threads);
  Post post;
  alignas(64) std::atomic<bool> is_done = false;
  const auto lead = [&](int64_t) { body({threads.parallel_for, threads.count, &post}); };
  Failure failure;
  start_members(threads, threads.members(), [&](int64_t member) {
    if (member == 0) failure.run(lead, 0), is_done = true;
    for (Backoff backoff; !is_done;) post.help() ? void(backoff = {}) : backoff.wait();
  });
  failure.rethrow();
}

}  // namespace attn8
