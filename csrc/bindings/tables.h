// The tensors of a linear layer, as the core's matrices.
#pragma once

#include <stdexcept>

#include "bindings/module.h"
#include "core/weights.h"

namespace attn8 {

using AnyTensor = nb::ndarray<nb::ro, nb::device::cpu>;
using Bytes = nb::ndarray<nb::ro, uint8_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;

struct Table {
  Matrix matrix;
  int64_t rows = 0, columns = 0;
};

// The last axis against all the others, which must be dense if there are several.
inline Table table_of(const AnyTensor& tensor) {
  const Dtype dtype = dtype_of(tensor.dtype());
  const int axes = static_cast<int>(tensor.ndim()), size = size_of(dtype);
  if (size == 1) throw nb::type_error("a linear layer takes float32, bfloat16 or float16");
  if (axes == 0 || tensor.size() == 0 || !tensor.data() || tensor.shape(axes - 1) > 1 << 30) {
    throw std::invalid_argument("a tensor of a linear layer is empty or too wide");
  }
  const int64_t columns = tensor.shape(axes - 1);
  int64_t dense = 1;
  for (int axis = axes - 1; axes > 2 && axis >= 0; dense *= tensor.shape(axis--)) {
    if (tensor.shape(axis) > 1 && tensor.stride(axis) != dense) {
      throw std::invalid_argument("a tensor of more than two axes must be contiguous");
    }
  }
  char* const data = static_cast<char*>(const_cast<void*>(tensor.data()));
  return {{data, dtype, size * (axes == 2 ? tensor.stride(0) : columns),
           columns == 1 ? size : size * tensor.stride(axes - 1)},
          static_cast<int64_t>(tensor.size()) / columns,
          columns};
}

// Empty for no tensor.
inline Matrix matrix_of(const std::optional<AnyTensor>& tensor, int64_t rows, int64_t columns,
                        bool is_output = false) {
  if (!tensor) return {};
  const auto [matrix, own_rows, own_columns] = table_of(*tensor);
  if (own_rows != rows || own_columns != columns ||
      (is_output && matrix.column_stride != size_of(matrix.dtype))) {
    throw std::invalid_argument("a tensor does not fit the weights of its linear layer");
  }
  return matrix;
}

inline CodedMatrix coded_of(const Bytes& bytes) {
  return {reinterpret_cast<char*>(const_cast<uint8_t*>(bytes.data())),
          bytes.data() ? static_cast<int64_t>(bytes.size()) : 0};
}

}  // namespace attn8
