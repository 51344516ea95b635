// Lists the memory that a thread needs next, for its products to fetch while they multiply.
#pragma once

#include <vector>

#include "core/tiles.h"

namespace attn8 {

class Lookahead {
 public:
  void clear() { tables_.clear(); }

  void add(const Matrix& matrix, int64_t rows, int width) {
    const int size = size_of(matrix.dtype);
    if (rows > 0 && matrix.column_stride == size) {
      tables_.push_back({matrix.data, matrix.row_stride, rows, width * size});
    }
  }

  // The next lines, or null. They are valid until the next call.
  const Prefetches* next() {
    if (tables_.empty()) return nullptr;
    Table table = tables_.back();
    for (const char*& line : lines_) {
      line = table.row + table.byte;
      if (table.byte + 64 < table.row_bytes) {
        table.byte += 64;
      } else if (--table.count > 0) {
        table.row += table.row_stride;
        table.byte = 0;
      }
    }
    tables_.back() = table;
    if (table.count <= 0) tables_.pop_back();
    return &lines_;
  }

 private:
  struct Table {
    const char* row;
    int64_t row_stride, count;
    int row_bytes, byte = 0;
  };
  Prefetches lines_;
  std::vector<Table> tables_;
};

}  // namespace attn8
