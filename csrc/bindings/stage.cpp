#include "core/stage.h"

#include <nanobind/stl/array.h>
#include <nanobind/stl/tuple.h>

#include <algorithm>

#include "bindings/tables.h"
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

// It keeps no tensor, so the caller must keep their memory where it is.
void make_stage(Stage* self, const std::string& isa, const std::vector<StepTuple>& given,
                std::array<int, kAreas> sizes, const std::vector<LayerTuple>& layer_tuples,
                const std::vector<AnyTensor>& weight_tensors) {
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
  new (self) Stage(find_kernel(isa), steps, sizes, layers, weights);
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
  if (!array.data) throw std::invalid_argument("a tensor has no storage");
  return array;
}

std::vector<int64_t> run_stage(const Stage& stage, const std::vector<AnyTensor>& given,
                               int64_t batch, int64_t tokens,
                               const std::vector<Precision>& precisions, int threads) {
  std::vector<Array> tensors(given.size());
  std::ranges::transform(given, tensors.begin(), array_with_heads);
  const nb::gil_scoped_release unlocked;
  return stage.run(tensors, batch, tokens, precisions, torch_threads(threads));
}

}  // namespace

void bind_stage(nb::module_& module) {
  nb::class_<Stage>(module, "Stage")
      .def("__init__", make_stage, "isa"_a, "steps"_a, "sizes"_a, "layers"_a, "weights"_a)
      .def("run", run_stage, "tensors"_a, "batch"_a, "tokens"_a, "precisions"_a, "threads"_a);
  module.attr("OPS") = kOpNames;
}

}  // namespace attn8
