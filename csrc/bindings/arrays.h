// The tensors of an attention call, as the core's arrays.
#pragma once

#include <stdexcept>

#include "bindings/module.h"
#include "core/problem.h"

namespace attn8 {

using Tensor = nb::ndarray<nb::ro, nb::ndim<4>, nb::device::cpu>;
using OutputTensor = nb::ndarray<nb::ndim<4>, nb::device::cpu>;

template <class AnyTensor>
Array array_of(const AnyTensor& tensor) {
  Array array{.dtype = dtype_of(tensor.dtype()), .given = true};
  bool empty = false;
  for (int axis = 0; axis < 4; ++axis) {
    array.shape[axis] = static_cast<int64_t>(tensor.shape(axis));
    array.strides[axis] = array.shape[axis] == 1 ? 0 : tensor.stride(axis) * size_of(array.dtype);
    empty |= array.shape[axis] == 0;
  }
  if (empty) return array;
  array.data = static_cast<char*>(const_cast<void*>(static_cast<const void*>(tensor.data())));
  if (!array.data) throw std::invalid_argument("a tensor has elements but no storage");
  return array;
}

template <class AnyTensor>
Array array_of(const std::optional<AnyTensor>& tensor) {
  return tensor ? array_of(*tensor) : Array{};
}

}  // namespace attn8
