#include "core/program.h"

#include <nanobind/stl/array.h>
#include <nanobind/stl/tuple.h>

#include <algorithm>
#include <chrono>

#include "bindings/arrays.h"
#include "bindings/tables.h"
#include "core/kv_buffer.h"
#include "isa/registry.h"

namespace attn8 {
namespace {

using Optional = std::optional<AnyTensor>;
using Numbers = std::array<int, 4>;
// The op; groups, width and index; the number; four places; what attention needs; is_constant.
using StepTuple = std::tuple<std::string, std::array<int, 3>, float, std::array<Numbers, 4>,
                             std::tuple<int, int, bool, uint8_t, bool>, bool>;
// The codes, the float weights, the bias and the noise limit.
using LayerTuple = std::tuple<Bytes, Optional, Optional, float>;
// The steps, the floats of each area, the layers, the other weights, and the places of its tensors.
using StageTuple = std::tuple<std::vector<StepTuple>, std::array<int, kAreas>,
                              std::vector<LayerTuple>, std::vector<AnyTensor>, std::vector<int>>;

constexpr std::chrono::milliseconds kSignalInterval{100};

const std::vector<std::string> kOpNames = {
#define ATTN8_OP(op, name) name,
#include "core/ops.inc"
#undef ATTN8_OP
};

Op op_named(const std::string& name) {
  const auto found = std::ranges::find(kOpNames, name);
  if (found == kOpNames.end()) throw std::invalid_argument("there is no step " + name);
  return static_cast<Op>(found - kOpNames.begin());
}

Program::Part part_of(const Kernel& kernel, const StageTuple& stage) {
  const auto& [given, sizes, layer_tuples, weight_tensors, arrays] = stage;
  const auto place = [](const Numbers& x) { return Place{x[0], x[1], x[2], x[3]}; };
  std::vector<Step> steps;
  std::vector<Matrix> weights(weight_tensors.size());
  for (const auto& [name, head, number, at, attention, is_constant] : given) {
    const auto [key_heads, mask, has_tensors, masks, is_causal] = attention;
    const Step step = steps.emplace_back(Step{op_named(name),
                                              head[0],
                                              head[1],
                                              head[2],
                                              number,
                                              place(at[0]),
                                              place(at[1]),
                                              place(at[2]),
                                              place(at[3]),
                                              {key_heads, mask, has_tensors, masks, is_causal},
                                              is_constant});
    if (step.op == Op::kLoadWeight) {
      weights.at(step.index) = matrix_of(weight_tensors.at(step.index), 1, step.width);
    }
  }
  std::vector<Linear> layers;
  for (const auto& [codes, floats, bias, noise_limit] : layer_tuples) {
    const CodedMatrix coded = coded_of(codes);
    layers.push_back({coded, matrix_of(floats, coded.outputs, coded.inputs),
                      matrix_of(bias, 1, coded.outputs), noise_limit});
  }
  return {Stage(kernel, steps, sizes, layers, weights), arrays};
}

// It keeps no tensor, so the caller must keep their memory where it is.
void make_program(Program* self, const std::string& isa, const std::vector<StageTuple>& stages,
                  int tensors) {
  std::vector<Program::Part> parts;
  for (const StageTuple& stage : stages) parts.push_back(part_of(find_kernel(isa), stage));
  new (self) Program(std::move(parts), tensors);
}

// One of three axes has a single head.
Array array_with_heads(const AnyTensor& x) {
  if (x.ndim() != 3 && x.ndim() != 4) throw std::invalid_argument("a tensor has other axes");
  Array array{
      static_cast<char*>(const_cast<void*>(x.data())), dtype_of(x.dtype()), {1, 1, 1, 1}, {}, true};
  for (size_t axis = 0; axis < x.ndim(); ++axis) {
    const size_t own = axis + (axis > 0 && x.ndim() == 3);
    array.shape[own] = x.shape(axis);
    array.strides[own] = x.shape(axis) == 1 ? 0 : x.stride(axis) * size_of(array.dtype);
  }
  return array;
}

// An operand is a tensor, or a buffer, which stands for its keys and its values.
std::optional<std::vector<int64_t>> run_program(
    const Program& program, const nb::list& operands, int64_t batch, int64_t tokens,
    const std::vector<std::optional<Precision>>& precisions, bool skips_padding, int count) {
  const Threads threads = torch_threads(count);
  std::vector<Array> arrays;
  std::vector<AnyTensor> tensors;
  std::vector<KvBuffer> views;  // Another thread may move a buffer's tokens meanwhile.
  std::vector<KvBuffer*> growing;
  arrays.reserve(program.arrays()), views.reserve(operands.size());
  for (const nb::handle operand : operands) {
    if (tokens < 1 || std::ssize(arrays) >= program.arrays())
      throw std::invalid_argument("a program takes fewer tensors, and some tokens");
    if (!nb::isinstance<KvBuffer>(operand)) {
      arrays.push_back(array_with_heads(tensors.emplace_back(nb::cast<AnyTensor>(operand))));
      continue;
    }
    KvBuffer& buffer = nb::cast<KvBuffer&>(operand);
    const int64_t added = program.appends_to(arrays.size()) ? tokens : 0;
    // Its new tokens count only after the last stage, so no later one may need them.
    if (std::ranges::count(growing, &buffer)) return std::nullopt;
    if (added) buffer.reserve(added, threads), growing.push_back(&buffer);
    views.push_back(buffer);
    for (const bool of_values : {false, true}) arrays.push_back(buffer.view(of_values, added));
  }
  auto polled = std::chrono::steady_clock::now();
  const auto poll = [&] {
    if (std::chrono::steady_clock::now() - polled < kSignalInterval) return;
    const nb::gil_scoped_acquire locked;
    if (PyErr_CheckSignals()) throw nb::python_error();
    polled = std::chrono::steady_clock::now();
  };
  const auto widened = [&] {
    const nb::gil_scoped_release unlocked;
    return program.run({arrays, batch, tokens, precisions, skips_padding}, poll, threads);
  }();
  for (size_t i = 0; widened && i < growing.size(); ++i) growing[i]->append(tokens);
  return widened;
}

void make_buffer(KvBuffer* self, const Tensor& keys, const Tensor& values, int64_t most_kept,
                 int threads) {
  new (self) KvBuffer(array_of(keys), array_of(values), most_kept, torch_threads(threads));
}

void copy_buffer(const KvBuffer& buffer, const OutputTensor& keys, const OutputTensor& values,
                 int threads) {
  buffer.copy_to(array_of(keys), array_of(values), torch_threads(threads));
}

}  // namespace

void bind_program(nb::module_& module) {
  nb::class_<Program>(module, "Program")
      .def("__init__", make_program, "isa"_a, "stages"_a, "tensors"_a)
      .def("run", run_program, "operands"_a, "batch"_a, "tokens"_a, "precisions"_a,
           "skips_padding"_a, "threads"_a);
  nb::class_<KvBuffer>(module, "KvBuffer")
      .def("__init__", make_buffer, "keys"_a, "values"_a, "most_kept"_a, "threads"_a)
      .def_prop_ro("length", &KvBuffer::length)
      .def_prop_ro("appended", &KvBuffer::appended)
      .def("reorder", &KvBuffer::reorder, "order"_a)
      .def("copy_to", copy_buffer, "keys"_a, "values"_a, "threads"_a);
  module.attr("OPS") = kOpNames;
}

}  // namespace attn8
