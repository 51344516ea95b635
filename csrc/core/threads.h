// Runs jobs on the host's threads.
#pragma once

#include <algorithm>
#include <cstdint>

#include "core/callback.h"

namespace attn8 {

// The signature of torch_parallel_for.
using ParallelFor = int32_t (*)(int64_t begin, int64_t end, int64_t grain,
                                void (*body)(int64_t begin, int64_t end, void* context),
                                void* context);

struct Threads {
  ParallelFor parallel_for = nullptr;  // Null for the calling thread alone.
  int count = 1;
  class Post* post = nullptr;  // Where this thread offers jobs to others that are waiting for them.

  int members() const { return parallel_for ? std::max(1, count) : 1; }
};

using Job = Callback<int64_t>;

// Starts jobs 0 to count - 1 in order, each on whichever member is free. Rethrows the first
// exception.
void run_jobs(Threads, int64_t count, Job);

// The same for a few long tasks, each of which runs jobs of its own on the threads that it is
// given. A task stays on one member, whose cache holds its data, until others run out of tasks.
void run_tasks(Threads, int64_t count, Callback<int64_t, Threads> task);

// Runs the body on the calling thread, while the others stay awake for its jobs. A job then starts
// several times sooner than in a parallel region of its own.
void keep_together(Threads, Callback<Threads> body);

}  // namespace attn8
