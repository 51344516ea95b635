#include "core/linear.h"

#include "bindings/tables.h"
#include "isa/registry.h"

namespace attn8 {
namespace {

using Indices = nb::ndarray<nb::ro, int64_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using Optional = std::optional<AnyTensor>;

void encode_weights(const std::string& isa, const AnyTensor& weights, const Bytes& codes,
                    float stretch, int threads) {
  if (!(stretch >= 1)) throw std::invalid_argument("shorter steps would let the codes overflow");
  const CodedMatrix coded = coded_of(codes);
  const Matrix matrix = matrix_of(weights, coded.outputs, coded.inputs);
  const nb::gil_scoped_release unlocked;
  encode_matrix(find_kernel(isa), matrix, coded, stretch, torch_threads(threads));
}

void decode_weights(const std::string& isa, const Bytes& codes, const std::optional<Indices>& rows,
                    const AnyTensor& out, int threads) {
  const CodedMatrix coded = coded_of(codes);
  const int64_t count = rows ? rows->size() : coded.outputs;
  const Matrix matrix = matrix_of(out, count, coded.inputs, true);
  const nb::gil_scoped_release unlocked;
  decode_matrix(find_kernel(isa), coded, rows ? rows->data() : nullptr, count, matrix,
                torch_threads(threads));
}

int64_t linear(const std::string& isa, const AnyTensor& x, const Bytes& codes,
               const Optional& floats, const Optional& bias, const AnyTensor& out,
               float noise_limit, int threads) {
  const CodedMatrix coded = coded_of(codes);
  const Linear layer{coded, matrix_of(floats, coded.outputs, coded.inputs),
                     matrix_of(bias, 1, coded.outputs), noise_limit, coded.is_centred};
  const int64_t tokens = table_of(x).rows;
  const LinearCall call{&layer, matrix_of(x, tokens, coded.inputs),
                        matrix_of(out, tokens, coded.outputs, true)};
  const nb::gil_scoped_release unlocked;
  return run_linear(find_kernel(isa), call, tokens, torch_threads(threads));
}

uint64_t checksum_of(const Bytes& bytes, int threads) {
  const nb::gil_scoped_release unlocked;
  return checksum(reinterpret_cast<const char*>(bytes.data()), bytes.size(),
                  torch_threads(threads));
}

}  // namespace

void bind_linear(nb::module_& module) {
  module.def("encode_weights", encode_weights, "isa"_a, "weights"_a, "codes"_a, "stretch"_a,
             "threads"_a);
  module.def("decode_weights", decode_weights, "isa"_a, "codes"_a, "rows"_a.none(), "out"_a,
             "threads"_a);
  module.def("linear", linear, "isa"_a, "x"_a, "codes"_a, "floats"_a.none(), "bias"_a.none(),
             "out"_a, "noise_limit"_a, "threads"_a);
  module.def("checksum", checksum_of, "bytes"_a, "threads"_a);
}

}  // namespace attn8
