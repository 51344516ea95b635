// Only this folder knows Python. Tensors arrive as DLPack capsules, so no torch library is linked.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "core/rows.h"
#include "core/threads.h"

namespace attn8 {

namespace nb = nanobind;
using namespace nb::literals;

Dtype dtype_of(nb::dlpack::dtype);
Threads torch_threads(int count);

void bind_attention(nb::module_&);
void bind_guards(nb::module_&);
void bind_convolution(nb::module_&);
void bind_linear(nb::module_&);
void bind_pages(nb::module_&);
void bind_program(nb::module_&);

}  // namespace attn8
