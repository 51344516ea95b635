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

class alignas(64) Post {
 public:
  void run(Queue& queue) {
    offered_ = &queue;
    drain(0, 1, &queue);
    offered_ = nullptr;
    while (helpers_ > 0) std::this_thread::yield();
  }

  void help(int member) {
    if (!offered_) return;
    // Counted first, so that the owner cannot leave between the load and the use of its queue.
    ++helpers_;
    if (Queue* const queue = offered_) drain(member, member + 1, queue);
    --helpers_;
  }

 private:
  std::atomic<Queue*> offered_ = nullptr;
  std::atomic<int> helpers_ = 0;
};

void run_jobs(Threads threads, int64_t count, const Job& job) {
  Queue queue{job, count};
  const int64_t members = std::min<int64_t>(threads.members(), count);
  if (threads.post && count > 1) {
    threads.post->run(queue);
  } else if (members <= 1) {
    drain(0, 1, &queue);
  } else if (threads.parallel_for(0, members, 1, drain, &queue) != 0) {
    throw std::runtime_error("torch could not run a parallel region");
  }
  if (queue.failure) std::rethrow_exception(queue.failure);
}

void run_tasks(Threads threads, int64_t count, const std::function<void(int64_t, Threads)>& task) {
  std::vector<Post> posts(threads.members());
  // The host may run the members one after another, so none waits for a task that has not begun.
  std::atomic<int64_t> next = 0, running = 0;
  run_jobs(threads, posts.size(), [&](int64_t own, int member) {
    ++running;
    try {
      for (int64_t index; (index = next++) < count;) task(index, {.post = &posts[own]});
    } catch (...) {
      next = count;
      --running;
      throw;
    }
    for (--running; running > 0; std::this_thread::yield()) {
      for (Post& post : posts) post.help(member);
    }
  });
}

}  // namespace attn8
