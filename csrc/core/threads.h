// Runs jobs on the host's threads.
#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>

namespace attn8 {

// The signature of torch_parallel_for.
using ParallelFor = int32_t (*)(int64_t begin, int64_t end, int64_t grain,
                                void (*body)(int64_t begin, int64_t end, void* context),
                                void* context);

struct Threads {
  ParallelFor parallel_for = nullptr;  // Null for the calling thread alone.
  int count = 1;

  int members() const { return parallel_for ? std::max(1, count) : 1; }
};

using Job = std::function<void(int64_t index, int member)>;

// Starts jobs 0 to count - 1 in order, each on whichever member is free. Rethrows the first
// exception.
void run_jobs(Threads, int64_t count, const Job&);

}  // namespace attn8
