// The threads of one attention call, with their working memory.
#pragma once

#include "core/scratch.h"
#include "core/threads.h"

namespace attn8 {

class Team {
 public:
  Team(const Problem& problem, Threads threads) : problem_(problem), threads_(threads) {}

  void run(int64_t count, Job job) const { run_jobs(threads_, count, job); }
  int size() const { return threads_.members(); }

  // The calling thread's. It outlasts the call, since fresh pages cost more than a small head.
  Scratch& scratch() const {
    thread_local const std::unique_ptr<Scratch> own = std::make_unique<Scratch>();
    own->fit(problem_);
    return *own;
  }

 private:
  const Problem& problem_;
  Threads threads_;
};

}  // namespace attn8
