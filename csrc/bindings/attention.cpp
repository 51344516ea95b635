#include <nanobind/stl/tuple.h>

#include <map>
#include <stdexcept>

#include "bindings/arrays.h"
#include "core/direct.h"
#include "core/schedule.h"
#include "isa/registry.h"
#include "tolerance/tolerance.h"

namespace attn8 {
namespace {

// What the bytes of a uint8 tensor mean, their descale, its block, and the zero point.
using Encoding = std::tuple<std::string, Tensor, int64_t, float>;

template <class T>
T look_up(const char* what, const std::string& name, const std::map<std::string, T>& known) {
  if (const auto found = known.find(name); found != known.end()) return found->second;
  throw std::invalid_argument(std::string("unknown ") + what + " '" + name + "'");
}

Operand operand_of(const Tensor& tensor, const std::optional<Encoding>& encoding) {
  static const std::map<std::string, Dtype> formats{{"float8_e4m3fn", Dtype::kE4m3fn},
                                                    {"float8_e4m3fnuz", Dtype::kE4m3fnuz},
                                                    {"float8_e5m2", Dtype::kE5m2},
                                                    {"int8", Dtype::kInt8},
                                                    {"uint8", Dtype::kUint8}};
  if (!encoding) return {array_of(tensor), {}};
  const auto& [format, descale, block, zero_point] = *encoding;
  Operand operand{array_of(tensor), array_of(descale), block, zero_point};
  if (operand.values.dtype != Dtype::kUint8) throw nb::type_error("encoded data must be uint8");
  operand.values.dtype = look_up("8-bit format", format, formats);
  return operand;
}

using NamedRecipe = std::tuple<std::string, std::string, float>;

Recipe recipe_of(const NamedRecipe& recipe) {
  // The CPUs have no FP8 multiplier: such values are rounded, and then held in 16 bits.
  static const std::map<std::string, ScoreFormat> of_scores{
      {"int8", kScores8}, {"int16", kScores16}, {"fp8", kScores16}};
  static const std::map<std::string, ValueFormat> of_values{
      {"int8", kValues8}, {"int16", kValues16}, {"fp8", kValuesFp8}};
  const auto& [scores, values, noise_limit] = recipe;
  return {look_up("format", scores, of_scores), look_up("format", values, of_values), noise_limit};
}

void make_precision(Precision* precision, const NamedRecipe& usual, int64_t fewest_outputs,
                    const NamedRecipe& for_few_outputs, float padding_bias) {
  new (precision) Precision{.usual = recipe_of(usual),
                            .for_few_outputs = recipe_of(for_few_outputs),
                            .fewest_outputs = fewest_outputs,
                            .padding_bias = padding_bias};
}

// A checked problem, with the tensors that it points into.
class AttentionCall {
 public:
  AttentionCall(const std::string& isa, const Precision& precision, Tensor query, Tensor key,
                Tensor value, std::optional<Encoding> query_encoding,
                std::optional<Encoding> key_encoding, std::optional<Encoding> value_encoding,
                double scale, float softcap, std::optional<Tensor> mask,
                std::optional<Tensor> sinks, std::optional<int64_t> left,
                std::optional<int64_t> right, bool bottom_right, std::optional<Tensor> cos,
                std::optional<Tensor> sin, bool interleaved,
                const std::vector<int64_t>& query_offsets, const std::vector<int64_t>& key_offsets,
                std::tuple<int, int, int> schedule)
      : inputs_{query, key, value, cos, sin},
        encodings_{query_encoding, key_encoding, value_encoding},
        kept_{mask, sinks} {
    problem_ = {
        .kernel = &find_kernel(isa),
        .schedule = {std::get<0>(schedule), std::get<1>(schedule), std::get<2>(schedule)},
        .precision = precision,
        .query = operand_of(query, query_encoding),
        .key = operand_of(key, key_encoding),
        .value = operand_of(value, value_encoding),
        .sequences = {},
        .scale = scale,
        .softcap = softcap,
        .mask = array_of(mask),
        .sinks = array_of(sinks),
        .left = left.value_or(kUnbounded),
        .right = right.value_or(kUnbounded),
        .bottom_right = bottom_right,
        .cos = array_of(cos),
        .sin = array_of(sin),
        .interleaved = interleaved,
    };
    problem_.sequences = split_sequences(problem_, query_offsets, key_offsets);
    check(problem_);
  }

  AttentionCall(const AttentionCall&) = delete;

  void pack(int threads) {
    if (heads_) return;
    {
      const nb::gil_scoped_release unlocked;
      heads_ = attn8::pack(problem_, torch_threads(threads));
    }
    inputs_.clear();
    encodings_.clear();
  }

  void run(const OutputTensor& out, const std::optional<OutputTensor>& lse, int threads) const {
    const Outputs outputs{array_of(out), array_of(lse)};
    check(problem_, outputs);
    const nb::gil_scoped_release unlocked;
    if (heads_) return attn8::run(problem_, *heads_, outputs, torch_threads(threads));
    attn8::run(problem_, outputs, torch_threads(threads));
  }

  void run_direct(const OutputTensor& out, const std::optional<OutputTensor>& lse,
                  int threads) const {
    if (heads_) throw std::invalid_argument("a packed call no longer has its inputs");
    const Outputs outputs{array_of(out), array_of(lse)};
    check(problem_, outputs);
    const nb::gil_scoped_release unlocked;
    attn8::run_direct(problem_, outputs, torch_threads(threads));
  }

  // For each head: its error, its density, and the recipe that it took.
  std::optional<std::vector<std::tuple<double, double, int>>> run_within(
      const OutputTensor& out, double error, const std::vector<NamedRecipe>& recipes,
      const std::optional<OutputTensor>& picture, int threads) const {
    if (heads_) throw std::invalid_argument("a packed call no longer has its inputs");
    const Outputs outputs{array_of(out), {}};
    check(problem_, outputs);
    Tolerance tolerance{error, {}, array_of(picture)};
    for (const NamedRecipe& recipe : recipes) tolerance.recipes.push_back(recipe_of(recipe));
    const nb::gil_scoped_release unlocked;
    const auto outcomes = attn8::run_within(problem_, outputs, tolerance, torch_threads(threads));
    if (!outcomes) return {};
    std::vector<std::tuple<double, double, int>> rows;
    for (const HeadOutcome& x : *outcomes) rows.emplace_back(x.error, x.density, x.recipe);
    return rows;
  }

  int64_t packed_bytes() const {
    int64_t total = 0;
    for (size_t h = 0; heads_ && h < heads_->size(); ++h) total += (*heads_)[h].bytes();
    return total;
  }

 private:
  std::vector<std::optional<Tensor>> inputs_;
  std::vector<std::optional<Encoding>> encodings_;
  std::vector<std::optional<Tensor>> kept_;
  Problem problem_;
  std::optional<std::vector<Head>> heads_;
};

}  // namespace

void bind_attention(nb::module_& module) {
  using OptionalTensor = std::optional<Tensor>;
  using OptionalEncoding = std::optional<Encoding>;
  using Reach = std::optional<int64_t>;
  using Offsets = const std::vector<int64_t>&;

  nb::class_<Precision>(module, "Precision")
      .def("__init__", make_precision, "usual"_a, "fewest_outputs"_a, "for_few_outputs"_a,
           "padding_bias"_a);
  nb::class_<AttentionCall>(module, "AttentionCall")
      .def(nb::init<const std::string&, const Precision&, Tensor, Tensor, Tensor, OptionalEncoding,
                    OptionalEncoding, OptionalEncoding, double, float, OptionalTensor,
                    OptionalTensor, Reach, Reach, bool, OptionalTensor, OptionalTensor, bool,
                    Offsets, Offsets, std::tuple<int, int, int>>(),
           "isa"_a, "precision"_a, "query"_a, "key"_a, "value"_a, "query_encoding"_a = nb::none(),
           "key_encoding"_a = nb::none(), "value_encoding"_a = nb::none(), "scale"_a = 1.0,
           "softcap"_a = 0.0f, "mask"_a = nb::none(), "sinks"_a = nb::none(), "left"_a = nb::none(),
           "right"_a = nb::none(), "bottom_right"_a = false, "cos"_a = nb::none(),
           "sin"_a = nb::none(), "interleaved"_a = false, "query_offsets"_a = nb::tuple(),
           "key_offsets"_a = nb::tuple(), "schedule"_a = nb::make_tuple(0, 8, 0))
      .def("pack", &AttentionCall::pack, "threads"_a)
      .def("run", &AttentionCall::run, "out"_a, "lse"_a.none(), "threads"_a)
      .def("run_direct", &AttentionCall::run_direct, "out"_a, "lse"_a.none(), "threads"_a)
      .def("run_within", &AttentionCall::run_within, "out"_a, "tolerance"_a, "recipes"_a,
           "picture"_a.none(), "threads"_a)
      .def_prop_ro("packed_bytes", &AttentionCall::packed_bytes);
}

}  // namespace attn8
