// The closed pages of a cache. attn8/numerics/page_codes.py writes them, and explains the format.
#pragma once

#include <vector>

#include "core/tiles.h"

namespace attn8 {

// One batch item's block of each head.
struct Page {
  // Throws std::invalid_argument unless the bytes are as many as the rest implies.
  Page(const void* data, int64_t bytes, const std::vector<int>& bits, int width, bool is_key);

  std::vector<PageBlock> blocks;
  int width;
  bool is_key;
};

using PageTable = std::vector<std::vector<const Page*>>;  // [batch item][page]

}  // namespace attn8
