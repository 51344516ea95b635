// Attention that pools the keys that matter little, on the heads where that pays.
#pragma once

#include "tolerance/forecast.h"
#include "tolerance/tolerance.h"

namespace attn8 {

struct SparseSpace {
  Arranged arranged;
  std::vector<Sample> probes;
  Groups groups;
  Forecast forecast;
  Buffer<float> floats;
};

// Of one key head, once it is arranged. A query head that gets no outcome is left to run dense.
std::vector<std::optional<HeadOutcome>> run_sparse(SparseSpace&, Head& packed, HeadId,
                                                   const Outputs&, const Tolerance&, Team&);

}  // namespace attn8
