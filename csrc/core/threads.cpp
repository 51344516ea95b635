#include "core/threads.h"

#include <atomic>
#include <exception>
#include <stdexcept>
#include <thread>
#include <vector>

#include "core/float_mode.h"

namespace attn8 {
namespace {

// The host splits a range statically, so it only starts the members; they take jobs from here.
struct Queue {
  const Job job;
  const int64_t count;
  std::atomic<int64_t> next = 0;
  std::atomic<bool> failed = false;
  std::exception_ptr failure = nullptr;

  void drain() {
    const FloatMode mode(Subnormals::kKeep);
    try {
      for (int64_t index; !failed && (index = next++) < count;) job(index);
    } catch (...) {
      if (!failed.exchange(true)) failure = std::current_exception();
    }
  }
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

class alignas(64) Post {
 public:
  void run(Queue& queue) {
    offered_ = &queue;
    queue.drain();
    offered_ = nullptr;
    for (Backoff backoff; helpers_ > 0;) backoff.wait();
  }

  // Returns whether there were jobs.
  bool help() {
    if (!offered_) return false;
    // Counted first, so that the owner cannot leave between the load and the use of its queue.
    ++helpers_;
    if (Queue* const queue = offered_) queue->drain(), offered_ = nullptr;
    --helpers_;
    return true;
  }

 private:
  std::atomic<Queue*> offered_ = nullptr;
  std::atomic<int> helpers_ = 0;
};

void run_jobs(Threads threads, int64_t count, Job job) {
  Queue queue{job, count};
  const int64_t members = std::min<int64_t>(threads.members(), count);
  if (threads.post && count > 1) {
    threads.post->run(queue);
  } else if (members <= 1) {
    queue.drain();
  } else {
    start_members(threads, members, [&](int64_t) { queue.drain(); });
  }
  if (queue.failure) std::rethrow_exception(queue.failure);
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
      for (Post& post : posts) post.help();
    }
  });
}

void keep_together(Threads threads, Callback<Threads> body) {
  if (threads.members() == 1) return body(threads);
  Post post;
  alignas(64) std::atomic<bool> is_done = false;
  const auto lead = [&](int64_t) { body({threads.parallel_for, threads.count, &post}); };
  Queue leader{lead, 1};
  start_members(threads, threads.members(), [&](int64_t member) {
    if (member == 0) leader.drain(), is_done = true;
    for (Backoff backoff; !is_done;) post.help() ? void(backoff = {}) : backoff.wait();
  });
  if (leader.failure) std::rethrow_exception(leader.failure);
}

}  // namespace attn8
