#include "core/linear.h"

#include <array>
#include <cstring>
#include <stdexcept>

#include "bindings/module.h"
#include "isa/registry.h"

namespace attn8 {
namespace {

using Tensor = nb::ndarray<nb::ro, nb::device::cpu>;

struct Table {
  Matrix matrix;
  int64_t rows, columns;
};

// The last axis against all the others, which must be dense if there are several.
Table table_of(const Tensor& tensor) {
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

// A few scattered weights, which betray a broad write that went past torch.
class Witnesses {
 public:
  // The caller keeps the memory alive for as long as it asks.
  explicit Witnesses(const Table& weights) : size_(size_of(weights.matrix.dtype)) {
    for (int i = 0; i < kCount; ++i) {
      places_[i] = weights.matrix.at(weights.rows * i / kCount, i * 2654435761 % weights.columns);
    }
    seen_ = read();
  }

  bool agree() const { return read() == seen_; }

 private:
  static constexpr int kCount = 8;
  using Bits = std::array<uint32_t, kCount>;

  Bits read() const {
    Bits bits{};
    for (int i = 0; i < kCount; ++i) std::memcpy(&bits[i], places_[i], size_);
    return bits;
  }

  int size_;
  std::array<const char*, kCount> places_;
  Bits seen_;
};

class BoundLinear {
 public:
  BoundLinear(const std::string& isa, const Tensor& weights, int threads) {
    const Table table = table_of(weights);
    const nb::gil_scoped_release unlocked;
    linear_.emplace(find_kernel(isa), table.matrix, table.rows, table.columns,
                    torch_threads(threads));
  }

  BoundLinear(const BoundLinear&) = delete;

  void watch(const Tensor& weights) { witnesses_.emplace(table_of(weights)); }

  // None if the weights have changed.
  std::optional<std::vector<int64_t>> run(const Tensor& x, const std::optional<Tensor>& bias,
                                          const Tensor& out, float noise_limit, int threads) const {
    const Table from = table_of(x), to = table_of(out), added = bias ? table_of(*bias) : Table{};
    if (from.columns != linear_->inputs() || to.columns != linear_->outputs() ||
        from.rows != to.rows || to.matrix.column_stride != size_of(to.matrix.dtype) ||
        (bias && (added.rows != 1 || added.columns != to.columns))) {
      throw std::invalid_argument("the input, bias and output do not fit the weights");
    }
    if (witnesses_ && !witnesses_->agree()) return std::nullopt;
    const nb::gil_scoped_release unlocked;
    return linear_->run(from.matrix, from.rows, added.matrix, to.matrix, noise_limit,
                        torch_threads(threads));
  }

  int64_t packed_bytes() const { return linear_->bytes(); }

 private:
  std::optional<Linear> linear_;
  std::optional<Witnesses> witnesses_;
};

}  // namespace

void bind_linear(nb::module_& module) {
  nb::class_<BoundLinear>(module, "Linear")
      .def(nb::init<const std::string&, const Tensor&, int>(), "isa"_a, "weights"_a, "threads"_a)
      .def("watch", &BoundLinear::watch, "weights"_a)
      .def("run", &BoundLinear::run, "x"_a, "bias"_a.none(), "out"_a, "noise_limit"_a, "threads"_a)
      .def_prop_ro("packed_bytes", &BoundLinear::packed_bytes);
}

}  // namespace attn8
