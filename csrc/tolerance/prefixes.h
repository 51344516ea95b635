// Recognises causality and padding, however the caller has spelled them.
#pragma once

#include <optional>

#include "core/team.h"

namespace attn8 {

// Query i sees the first limits[i] of the keys.
struct Prefixes {
  std::vector<int32_t> keys;
  std::vector<int32_t> limits;
};

// Nothing if the mask or window says anything else.
std::optional<Prefixes> find_prefixes(const Problem&, const Sequence&, Team&);

}  // namespace attn8
