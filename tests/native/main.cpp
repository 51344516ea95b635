// The core without Python, for emulators. tests/foreign.py is the other end.
//
//   runner list           the kernels that run here
//   runner products NAME  checks the integer products
//   runner attend NAME    reads a problem from stdin, and writes its output and LSE to stdout
//   runner pages NAME     the same on a cache's pages; the noise follows
//   runner within NAME    the same within a tolerance; each head's outcome follows
//   runner linear NAME    the same for a linear layer; the number of widened tokens follows
//   runner encode NAME    the same for coding weights; and decode, for decoding them
//   runner convolve NAME  the same for a convolution of planar images, after an activation
//   runner stage NAME     the same for the steps of a fused block, whose tensors it writes back
#include <cstdio>
#include <cstdlib>
#include <deque>
#include <limits>
#include <numeric>
#include <thread>

#if defined(_WIN32)
#include <fcntl.h>
#include <io.h>
#endif

#include "core/convolution.h"
#include "core/direct.h"
#include "core/linear.h"
#include "core/program.h"
#include "core/schedule.h"
#include "guarded.h"
#include "isa/registry.h"
#include "products.h"
#include "tolerance/tolerance.h"

namespace attn8 {
namespace {

template <class T>
T read() {
  T x;
  if (std::fread(&x, sizeof x, 1, stdin) != 1) std::abort();
  return x;
}

// Stands in for torch's pool, so that each platform's thread-local storage is put to work.
Threads two_threads() {
  const ParallelFor both = [](int64_t begin, int64_t end, int64_t, auto body, void* context) {
    std::thread other(body, begin + 1, end, context);
    body(begin, begin + 1, context);
    other.join();
    return 0;
  };
  return {both, 2};
}

std::deque<Guarded<char>> memory;

size_t bytes_of(const Array& array) { return array.given ? array.shape[0] * array.strides[0] : 0; }

Array read_array() {
  Array array;
  const int64_t dtype = read<int64_t>();
  if (dtype < 0) return array;
  array = {nullptr, static_cast<Dtype>(dtype), read<std::array<int64_t, 4>>(), {}, true};
  size_t bytes = size_of(array.dtype);
  for (int axis = 3; axis >= 0; --axis) {
    array.strides[axis] = array.shape[axis] == 1 && axis > 0 ? 0 : bytes;
    bytes *= array.shape[axis];
  }
  if (bytes > 0) array.data = memory.emplace_back(bytes).data;
  if (std::fread(array.data, 1, bytes, stdin) != bytes) std::abort();
  return array;
}

Array read_input() {
  Array array = read_array();
  if (array.shape[0] == 1) array.strides[0] = 0;
  return array;
}

PageTable read_pages(const Array& open, bool is_key) {
  static std::deque<Page> pages;
  PageTable table(open.shape[0], std::vector<const Page*>(read<int64_t>()));
  for (auto& item : table) {
    for (const Page*& page : item) {
      std::vector<int> bits(open.shape[1]);
      std::ranges::generate(bits, read<int>);
      const Array data = read_array();
      page = &pages.emplace_back(data.data, bytes_of(data), bits, open.shape[3], is_key);
    }
  }
  return table;
}

void attend_from_stdin(const std::string& command, const std::string& name) {
  Problem problem;
  problem.kernel = &find_kernel(name);
  problem.precision = read<Precision>();
  for (Operand* operand : {&problem.query, &problem.key, &problem.value})
    operand->values = read_input();
  for (Array* array : {&problem.mask, &problem.sinks, &problem.cos, &problem.sin})
    *array = read_input();
  problem.scale = read<double>();
  problem.softcap = read<double>();
  problem.left = read<int64_t>();
  problem.right = read<int64_t>();
  problem.bottom_right = read<int64_t>();
  problem.interleaved = read<int64_t>();
  const Outputs outputs{read_array(), read_array()};
  PageTable key_pages, value_pages;
  if (command == "pages") {
    problem.key.pages = &(key_pages = read_pages(problem.key.values, true));
    problem.value.pages = &(value_pages = read_pages(problem.value.values, false));
  }
  problem.sequences = split_sequences(problem, {}, {});
  check(problem);
  check(problem, outputs);
  std::vector<double> figures;
  if (command == "pages") {
    figures = {run_direct(problem, outputs, two_threads())};
  } else if (command == "within") {
    Tolerance tolerance{read<double>(), std::vector<Recipe>(read<int64_t>()), {}};
    std::ranges::generate(tolerance.recipes, read<Recipe>);
    const auto outcomes = run_within(problem, outputs, tolerance, two_threads());
    for (const HeadOutcome& x : outcomes.value_or(std::vector<HeadOutcome>{}))
      figures.insert(figures.end(), {x.error, x.density, 1.0 * x.recipe});
  } else {
    run(problem, outputs, two_threads());
  }
  for (const Array& array : {outputs.out, outputs.lse})
    std::fwrite(array.data, 1, bytes_of(array), stdout);
  std::fwrite(figures.data(), sizeof(double), figures.size(), stdout);
}

void linear_from_stdin(const std::string& command, const std::string& name) {
  const Kernel& kernel = find_kernel(name);
  const Array codes = read_array(), x = read_array();
  const CodedMatrix coded(codes.data, bytes_of(codes));
  const auto write = [](const Array& out) { std::fwrite(out.data, 1, bytes_of(out), stdout); };
  if (command == "encode") {
    encode_matrix(kernel, x.matrix(0, 0), coded, read<float>(), {});
    return write(codes);
  }
  if (command == "decode") {
    decode_matrix(kernel, coded, nullptr, coded.outputs, x.matrix(0, 0), {});
    return write(x);
  }
  const Array floats = read_array(), bias = read_array(), out = read_array();
  const Linear layer{coded, floats.matrix(0, 0), bias.matrix(0, 0), read<float>(),
                     coded.is_centred};
  LinearCall call{&layer, x.matrix(0, 0), out.matrix(0, 0)};
  call.widened = run_linear(kernel, call, x.shape[2], two_threads());
  write(out);
  std::fwrite(&call.widened, sizeof call.widened, 1, stdout);
}

Image image_of(const Array& x) {
  return {x.data,
          x.dtype,
          int(x.shape[1]),
          x.strides[1],
          {x.shape[0], x.shape[2], 1, x.shape[3]},
          {x.strides[0], x.strides[2], 0, x.strides[3]}};
}

void convolve_from_stdin(const std::string& name) {
  const Array codes = read_array(), x = read_array(), out = read_array();
  Convolution call{
      CodedMatrix(codes.data, bytes_of(codes)), image_of(x), image_of(out), {}, {}, 0.04, nullptr};
  call.in.activation = Activation{read<int>()};
  for (const int axis : {kHeight, kDepth, kWidth}) call.windows[axis] = read<Window>();
  Guarded<uint8_t> unresolved(call.out.pixels());
  call.unresolved = unresolved.data;
  run_convolution(find_kernel(name), call, two_threads());
  std::fwrite(out.data, 1, bytes_of(out), stdout);
}

template <class Read>
auto read_list(Read read_one) {
  std::vector<decltype(read_one())> items;
  for (int64_t count = read<int64_t>(); count > 0; --count) items.push_back(read_one());
  return items;
}

void stage_from_stdin(const std::string& name) {
  const auto steps = read_list(read<Step>);
  const auto layers = read_list([] {
    const Array codes = read_array(), bias = read_array();
    const float never_widens = std::numeric_limits<float>::infinity();
    return Linear{CodedMatrix(codes.data, bytes_of(codes)), {}, bias.matrix(0, 0), never_widens};
  });
  const auto weights = read_list([] { return read_array().matrix(0, 0); });
  const auto stored = read_list(read_array);
  std::vector<Array> tensors = stored;
  for (Array& x : tensors) x.strides[0] *= x.shape[0] > 1;
  std::vector<int> places(tensors.size());
  std::iota(places.begin(), places.end(), 0);
  const Stage stage(find_kernel(name), steps, {0, 0, read<int>()}, layers, weights);
  const Program program({{stage, places}}, tensors.size());
  program.run({tensors, tensors[0].shape[0], tensors[0].shape[2]}, [] {}, two_threads()).value();
  for (const Array& x : stored) std::fwrite(x.data, 1, bytes_of(x), stdout);
}

}  // namespace
}  // namespace attn8

int main(int count, char** arguments) {
#if defined(_WIN32)
  for (FILE* stream : {stdin, stdout}) _setmode(_fileno(stream), _O_BINARY);
#endif
  if (count < 3) {
    for (const auto& set : attn8::instruction_sets()) {
      if (set.runnable()) std::printf("%s\n", set.name);
    }
    return 0;
  }
  const std::string command = arguments[1];
  if (command == "products") return attn8::check_products(arguments[2]) != 0;
  if (command == "stage") {
    attn8::stage_from_stdin(arguments[2]);
  } else if (command == "convolve") {
    attn8::convolve_from_stdin(arguments[2]);
  } else if (command == "linear" || command == "encode" || command == "decode") {
    attn8::linear_from_stdin(command, arguments[2]);
  } else {
    attn8::attend_from_stdin(command, arguments[2]);
  }
}
