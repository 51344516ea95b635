#include "core/convolution.h"

#include <nanobind/stl/array.h>
#include <nanobind/stl/tuple.h>

#include "bindings/tables.h"
#include "isa/registry.h"

namespace attn8 {
namespace {

using Optional = std::optional<AnyTensor>;
using Table32 = nb::ndarray<nb::ro, float, nb::ndim<2>, nb::device::cpu>;
using Results = nb::ndarray<float, nb::ndim<2>, nb::c_contig, nb::device::cpu>;
// The tensor, its least norm, its scales and shifts as [item or 1, channel], and its activation.
using Term = std::tuple<AnyTensor, float, std::optional<Table32>, std::optional<Table32>, int>;
using Windows = std::array<std::array<int64_t, 4>, 3>;  // Height, depth and width.

Activation activation_of(int number) {
  if (number < 0 || number > static_cast<int>(Activation::kGelu))
    throw std::invalid_argument("there is no such activation");
  return Activation{number};
}

// [item, channel] and one to three more axes. A signal's is the height.
Image image_of(const AnyTensor& tensor) {
  const int axes = static_cast<int>(tensor.ndim());
  Image image{static_cast<char*>(const_cast<void*>(tensor.data())), dtype_of(tensor.dtype())};
  const int size = size_of(image.dtype);
  if (size == 1) throw nb::type_error("a convolution takes float32, bfloat16 or float16");
  if (axes < 3 || axes > 5 || tensor.size() == 0 || !image.data || tensor.shape(1) > 1 << 22)
    throw std::invalid_argument("an image is empty, or has too few or too many axes");
  image.channels = tensor.shape(1);
  image.channel_stride = image.channels == 1 ? size : size * tensor.stride(1);
  const int own[kImageAxes] = {0, axes == 5 ? 3 : 2, axes == 5 ? 2 : -1, axes > 3 ? axes - 1 : -1};
  for (int axis = 0; axis < kImageAxes; ++axis) {
    image.sizes[axis] = own[axis] < 0 ? 1 : tensor.shape(own[axis]);
    image.strides[axis] = own[axis] < 0 ? 0 : size * tensor.stride(own[axis]);
  }
  return image;
}

std::vector<float> padded(const std::optional<Table32>& table, float otherwise,
                          const Image& image) {
  const int64_t items = image.sizes[kItem], width = image.padded_channels();
  if (table && (int64_t(table->shape(1)) != image.channels ||
                (table->shape(0) != 1 && int64_t(table->shape(0)) != items))) {
    throw std::invalid_argument("the scales or shifts do not fit their image");
  }
  std::vector<float> all(items * width);
  for (int64_t item = 0; item < items; ++item) {
    for (int c = 0; c < image.channels; ++c)
      all[item * width + c] = table ? (*table)(table->shape(0) == 1 ? 0 : item, c) : otherwise;
  }
  return all;
}

Image image_of(const Term& term) {
  const auto& [tensor, least_norm, scales, shifts, activation] = term;
  Image image = image_of(tensor);
  image.least_norm = least_norm, image.activation = activation_of(activation);
  if (scales || shifts)
    image.scales = padded(scales, 1, image), image.shifts = padded(shifts, 0, image);
  return image;
}

Image output_of(const AnyTensor& tensor) {
  const Image image = image_of(tensor);
  int count = 2;
  const int64_t stride = image.run(0, count).row_stride;
  if (image.is_planar() && count > 1 && stride != size_of(image.dtype))
    throw std::invalid_argument("an output's channels or pixels must lie side by side");
  return image;
}

void require_alike(const Image& a, const Image& b) {
  if (a.channels != b.channels || !std::ranges::equal(a.sizes, b.sizes))
    throw std::invalid_argument("the images differ in shape");
}

int64_t convolution(const std::string& isa, const Term& x, bool is_doubled, const Bytes& codes,
                    const Optional& bias, const Windows& windows, const AnyTensor& out,
                    const Bytes& unresolved, float noise_limit, int threads) {
  Convolution call{coded_of(codes),
                   image_of(x),
                   output_of(out),
                   {},
                   {},
                   noise_limit,
                   const_cast<uint8_t*>(unresolved.data())};
  call.bias = matrix_of(bias, 1, call.out.channels);
  if (int64_t(unresolved.size()) != call.out.pixels())
    throw std::invalid_argument("each output pixel needs a flag");
  for (int axis = kHeight; axis < kImageAxes; ++axis) {
    const auto [taps, stride, padding, dilation] = windows[axis - kHeight];
    call.windows[axis] = {taps, stride, padding, dilation, is_doubled && axis != kDepth};
  }
  const nb::gil_scoped_release unlocked;
  return run_convolution(find_kernel(isa), call, torch_threads(threads));
}

void combine_images(const std::string& isa, const Term& x, const std::optional<Term>& y,
                    int activation, const AnyTensor& out, int threads) {
  const Image first = image_of(x), second = y ? image_of(*y) : Image{}, to = output_of(out);
  require_alike(first, to), require_alike(first, y ? second : first);
  const Activation own = activation_of(activation);
  const nb::gil_scoped_release unlocked;
  combine(find_kernel(isa), first, y ? &second : nullptr, own, to, torch_threads(threads));
}

// Writes the scales and shifts that take the image's own place, after a norm of its groups.
void group_norm(const std::string& isa, const Term& x, int groups, float epsilon,
                const std::optional<Table32>& weight, const std::optional<Table32>& bias,
                const Results& scales, const Results& shifts, int threads) {
  const Image image = image_of(x);
  const size_t items = image.sizes[kItem], channels = image.channels;
  for (const Results* each : {&scales, &shifts}) {
    if (groups < 1 || channels % groups || each->shape(0) != items || each->shape(1) != channels)
      throw std::invalid_argument("the groups or their results do not fit the image");
  }
  const std::vector<float> weights = padded(weight, 1, image), biases = padded(bias, 0, image);
  std::vector<float> means(items * groups), gains(items * groups);
  const nb::gil_scoped_release unlocked;
  group_moments(find_kernel(isa), image, groups, epsilon, means.data(), gains.data(),
                torch_threads(threads));
  const bool is_scaled = !image.scales.empty();
  for (size_t group = 0, width = channels / groups; group < means.size(); ++group) {
    const size_t item = group / groups, first = group % groups * width;
    for (size_t c = first; c < first + width; ++c) {
      const size_t at = item * image.padded_channels() + c;
      const float gain = gains[group] * weights[at];
      scales(item, c) = gain * (is_scaled ? image.scales[at] : 1);
      shifts(item, c) = gain * ((is_scaled ? image.shifts[at] : 0) - means[group]) + biases[at];
    }
  }
}

}  // namespace

void bind_convolution(nb::module_& module) {
  module.def("convolution", convolution, "isa"_a, "x"_a, "is_doubled"_a, "codes"_a, "bias"_a.none(),
             "windows"_a, "out"_a, "unresolved"_a, "noise_limit"_a, "threads"_a);
  module.def("combine_images", combine_images, "isa"_a, "x"_a, "y"_a.none(), "activation"_a,
             "out"_a, "threads"_a);
  module.def("group_norm", group_norm, "isa"_a, "x"_a, "groups"_a, "epsilon"_a, "weight"_a.none(),
             "bias"_a.none(), "scales"_a, "shifts"_a, "threads"_a);
}

}  // namespace attn8
