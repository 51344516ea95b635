// With its instructions in software, every set runs.
#pragma once

#include <string_view>

namespace attn8 {

inline bool has_feature(std::string_view) { return true; }

}  // namespace attn8
