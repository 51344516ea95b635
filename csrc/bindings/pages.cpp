#include "bindings/arrays.h"
#include "core/direct.h"
#include "isa/registry.h"

namespace attn8 {
namespace {

using Bytes = nb::ndarray<const uint8_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;

// These two keep alive what the core points into.
struct HeldPage {
  HeldPage(Bytes data, const std::vector<int>& bits, int width, bool is_key)
      : data(data), page(data.data(), data.size(), bits, width, is_key) {}

  Bytes data;
  Page page;
};

struct HeldTable {
  explicit HeldTable(nb::tuple items) : items(items) {
    for (nb::handle pages : items) {
      auto& own = table.emplace_back();
      for (nb::handle page : nb::cast<nb::tuple>(pages))
        own.push_back(&nb::cast<const HeldPage&>(page).page);
    }
  }

  nb::tuple items;
  PageTable table;
};

float attend_pages(const std::string& isa, const Tensor& query, const HeldTable& key_pages,
                   const HeldTable& value_pages, const Tensor& open_keys, const Tensor& open_values,
                   const OutputTensor& out, int threads, double scale,
                   const std::optional<Tensor>& mask, const std::optional<OutputTensor>& lse,
                   float softcap, const std::optional<Tensor>& sinks, std::optional<int64_t> left,
                   std::optional<int64_t> right, bool bottom_right) {
  Problem problem;
  problem.kernel = &find_kernel(isa);
  problem.query.values = array_of(query);
  problem.key.values = array_of(open_keys);
  problem.value.values = array_of(open_values);
  problem.key.pages = &key_pages.table;
  problem.value.pages = &value_pages.table;
  problem.scale = scale;
  problem.softcap = softcap;
  problem.mask = array_of(mask);
  problem.sinks = array_of(sinks);
  problem.left = left.value_or(kUnbounded);
  problem.right = right.value_or(kUnbounded);
  problem.bottom_right = bottom_right;
  problem.sequences = split_sequences(problem, {}, {});
  const Outputs outputs{array_of(out), array_of(lse)};
  check(problem);
  check(problem, outputs);
  const nb::gil_scoped_release unlocked;
  return run_direct(problem, outputs, torch_threads(threads));
}

}  // namespace

void bind_pages(nb::module_& module) {
  nb::class_<HeldPage>(module, "Page")
      .def(nb::init<Bytes, const std::vector<int>&, int, bool>(), "data"_a, "bits"_a, "width"_a,
           "is_key"_a);
  nb::class_<HeldTable>(module, "PageTable").def(nb::init<nb::tuple>(), "items"_a);
  module.def("attend_pages", attend_pages, "isa"_a, "query"_a, "key_pages"_a, "value_pages"_a,
             "open_keys"_a, "open_values"_a, "out"_a, "threads"_a, "scale"_a, "mask"_a = nb::none(),
             "lse"_a = nb::none(), "softcap"_a = 0.0f, "sinks"_a = nb::none(),
             "left"_a = nb::none(), "right"_a = nb::none(), "bottom_right"_a = false);
}

}  // namespace attn8
