// Runs jobs on the host's threads.
#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "core/scratch.h"

namespace attn8 {

// The signature of torch_parallel_for.
using ParallelFor = int32_t (*)(int64_t begin, int64_t end, int64_t grain,
                                void (*body)(int64_t begin, int64_t end, void* context),
                                void* context);

struct Threads {
  ParallelFor parallel_for = nullptr;  // Null for the calling thread alone.
  int count = 1;
};

class Team {
 public:
  using Job = std::function<void(int64_t index, int member)>;

  Team(const Problem&, Threads);

  // Runs jobs 0 to count - 1, each on whichever member is free. Rethrows the first exception.
  void run(int64_t count, const Job&);
  int size() const { return static_cast<int>(scratch_.size()); }
  Scratch& scratch(int member);

 private:
  const Problem& problem_;
  ParallelFor parallel_for_;
  std::vector<std::unique_ptr<Scratch>> scratch_;
};

}  // namespace attn8
