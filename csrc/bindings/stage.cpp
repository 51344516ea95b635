#include "core/stage.h"

#include <nanobind/stl/array.h>
#include <nanobind/stl/tuple.h>

#include "bindings/tables.h"
#include "isa/registry.h"

namespace attn8 {
namespace {

using Optional = std::optional<AnyTensor>;
using Numbers = std::array<int, 4>;
// The op, groups, width and index; the number; the places; whether it is constant.
using StepTuple = std::tuple<Numbers, float, Numbers, Numbers, Numbers, bool>;
// The codes, the float weights, the bias and the noise limit.
using LayerTuple = std::tuple<Bytes, Optional, Optional, float>;
using Tokens3 = nb::ndarray<nb::ro, nb::ndim<3>, nb::device::cpu>;

// It keeps no tensor, so the caller must keep their memory where it is.
void make_stage(Stage* self, const std::string& isa, const std::vector<StepTuple>& given,
                std::array<int, kAreas> sizes, const std::vector<LayerTuple>& layer_tuples,
                const std::vector<AnyTensor>& weight_tensors) {
  const auto place = [](const Numbers& x) { return Place{x[0], x[1], x[2], x[3]}; };
  std::vector<Step> steps;
  std::vector<Matrix> weights(weight_tensors.size());
  for (const auto& [head, number, out, a, b, is_constant] : given) {
    const Step step = steps.emplace_back(Step{static_cast<Op>(head[0]), head[1], head[2], head[3],
                                              number, place(out), place(a), place(b), is_constant});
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

std::vector<int64_t> run_stage(const Stage& stage, const std::vector<Tokens3>& given, int64_t batch,
                               int64_t tokens, int threads) {
  std::vector<TokenTensor> tensors(given.size());
  for (const Step& step : stage.steps()) {
    if (step.op != Op::kLoad && step.op != Op::kStore) continue;
    const Tokens3& x = given.at(step.index);
    const Dtype dtype = dtype_of(x.dtype());
    const auto size = [&](int axis) { return static_cast<int64_t>(x.shape(axis)); };
    const auto stride = [&](int axis) {
      return size(axis) > 1 ? x.stride(axis) * size_of(dtype) : 0;
    };
    const bool is_read = step.op == Op::kLoad;
    if (size_of(dtype) == 1 || !x.data() || size(1) != tokens || size(2) != step.width ||
        (size(0) != batch && !(is_read && size(0) == 1)) ||
        !(is_read || size(2) == 1 || x.stride(2) == 1)) {
      throw std::invalid_argument("a tensor does not fit its fused block");
    }
    char* const data = static_cast<char*>(const_cast<void*>(x.data()));
    tensors[step.index] = {{data, dtype, stride(1), stride(2)}, stride(0)};
  }
  const nb::gil_scoped_release unlocked;
  return stage.run(tensors, batch, tokens, torch_threads(threads));
}

// Whether these dicts and lists still hold the very objects in `contents`, one after another.
bool are_unchanged(const nb::list& containers, const nb::list& contents) {
  const Py_ssize_t size = contents.size();
  Py_ssize_t at = 0;
  const auto is_next = [&](PyObject* x) {
    return at < size && PyList_GetItem(contents.ptr(), at++) == x;
  };
  for (const nb::handle container : containers) {
    if (PyDict_Check(container.ptr())) {
      PyObject *key, *value;
      for (Py_ssize_t place = 0; PyDict_Next(container.ptr(), &place, &key, &value);) {
        if (!is_next(key) || !is_next(value)) return false;
      }
    } else {
      for (const nb::handle item : container) {
        if (!is_next(item.ptr())) return false;
      }
    }
    if (!is_next(container.ptr())) return false;
  }
  return at == size;
}

}  // namespace

void bind_stage(nb::module_& module) {
  nb::class_<Stage>(module, "Stage")
      .def("__init__", make_stage, "isa"_a, "steps"_a, "sizes"_a, "layers"_a, "weights"_a)
      .def("run", run_stage, "tensors"_a, "batch"_a, "tokens"_a, "threads"_a);
  module.def("are_unchanged", are_unchanged, "containers"_a, "contents"_a);
}

}  // namespace attn8
