#include "core/pages.h"

#include <stdexcept>

namespace attn8 {

Page::Page(const void* data, int64_t bytes, const std::vector<int>& bits, int width, bool is_key)
    : width(width), is_key(is_key) {
  if (width < 1 || width > kMaxWidth) throw std::invalid_argument("head sizes must be 1 to 512");
  const int64_t padded = round_up(width, kRowAlign);
  const int64_t header_bytes = 6 * padded + (is_key ? 0 : 2 * kTile);
  const char* const start = static_cast<const char*>(data);
  int64_t header = 0, body = header_bytes * bits.size();
  for (int own : bits) {
    if (own != 4 && own != 8 && own != 16 && own != 32)
      throw std::invalid_argument("a page's codes must have 4, 8, 16 or 32 bits");
    const int64_t end = body + kTile * padded * own / 8;
    if (end > bytes) break;
    blocks.push_back({start + header, start + body, own});
    header += header_bytes;
    body = end;
  }
  if (blocks.size() != bits.size() || body != bytes)
    throw std::invalid_argument("a page's size does not match its codes");
}

}  // namespace attn8
