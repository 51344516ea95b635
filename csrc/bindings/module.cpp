#include "bindings/module.h"

#include <nanobind/stl/pair.h>

#include <stdexcept>

#include "bindings/symbols.h"
#include "isa/registry.h"

namespace attn8 {
namespace {

ParallelFor torch_parallel_for = nullptr;

bool use_threads_of(const std::string& library) {
  void* const symbol = loaded_symbol(library, "torch_parallel_for");
  if (symbol) torch_parallel_for = reinterpret_cast<ParallelFor>(symbol);
  return symbol != nullptr;
}

std::vector<std::pair<std::string, bool>> list_instruction_sets() {
  std::vector<std::pair<std::string, bool>> sets;
  for (const InstructionSet& set : instruction_sets()) {
    if (set.kernel) sets.emplace_back(set.name, set.cpu_has_it);
  }
  return sets;
}

std::vector<std::string> list_left_out() {
  std::vector<std::string> names;
  for (const InstructionSet& set : instruction_sets()) {
    if (!set.kernel && set.cpu_has_it) names.push_back(set.name);
  }
  return names;
}

void translate_allocation_failure(const std::exception_ptr& failure, void*) {
  const char* const message = "attn8 could not allocate memory for its quantized tensors";
  try {
    std::rethrow_exception(failure);
  } catch (const std::bad_alloc&) {
    PyErr_SetString(PyExc_MemoryError, message);
  } catch (const std::length_error&) {
    PyErr_SetString(PyExc_MemoryError, message);
  }
}

}  // namespace

Dtype dtype_of(nb::dlpack::dtype type) {
  using Code = nb::dlpack::dtype_code;
  const auto is = [&](Code code, uint8_t bits) {
    return type == nb::dlpack::dtype{static_cast<uint8_t>(code), bits, 1};
  };
  if (is(Code::Float, 32)) return Dtype::kFloat32;
  if (is(Code::Bfloat, 16)) return Dtype::kBfloat16;
  if (is(Code::Float, 16)) return Dtype::kFloat16;
  if (is(Code::UInt, 8)) return Dtype::kUint8;
  if (is(Code::Bool, 8)) return Dtype::kBool;
  throw nb::type_error("tensors must be float32, bfloat16, float16, uint8 or bool");
}

Threads torch_threads(int count) { return {torch_parallel_for, count}; }

}  // namespace attn8

NB_MODULE(_native, module) {
  // Cached objects may outlive the interpreter's last collection, which is no news for a user.
  nanobind::set_leak_warnings(false);
  using namespace attn8;
  nb::register_exception_translator(translate_allocation_failure);
  module.attr("MAX_HEAD_SIZE") = kMaxWidth;
  module.def("instruction_sets", list_instruction_sets);
  module.def("left_out", list_left_out);
  module.def("use_threads_of", use_threads_of, "library"_a);
  bind_attention(module);
  bind_guards(module);
  bind_convolution(module);
  bind_linear(module);
  bind_pages(module);
  bind_program(module);
}
