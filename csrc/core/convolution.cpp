// A band of rows at a time: its pixels are packed and multiplied, and its outputs checked.
#include "core/convolution.h"

#include <atomic>
#include <cmath>
#include <cstring>
#include <stdexcept>

#include "core/buffer.h"
#include "core/float_mode.h"

namespace attn8 {
namespace {

constexpr int64_t kBandBytesPerThread = 1 << 18, kFloatsPerJob = 1 << 15;
constexpr int kTilePixels = 288;
// Where pixels are doubled, a tile is nearly square, so that most products serve four outputs.
constexpr int kDoubledRows = 16, kDoubledColumns = 32;
constexpr int kJobsPerThread = 4;
constexpr int64_t kPadding = -(int64_t{1} << 40);  // Any sum with it is negative.

// The packed pixels of some rows. Slot 0 holds zeros.
class PackedRows {
 public:
  void reset(int slices, int64_t pixels) {
    slices_ = slices, first = last = 0;
    words_.resize((pixels + 1) * slices * kSliceWords),
        runs_.resize((pixels + 1) * slices * kSliceRuns);
    starts_.resize(pixels + 1), steps_.resize(pixels + 1), grains_.resize(pixels + 1);
    each_array([](auto* data, int64_t width) { std::memset(data, 0, width * sizeof *data); });
  }

  // Goes on to these pixels, and returns the first that is yet to be packed.
  int64_t advance(int64_t new_first, int64_t new_last) {
    const int64_t kept = std::max<int64_t>(0, last - new_first);
    each_array([&](auto* data, int64_t width) {
      if (kept)
        std::memmove(data + width, data + (1 + new_first - first) * width,
                     kept * width * sizeof *data);
    });
    first = new_first, last = std::max(last, new_last);
    return first + kept;
  }

  PackedTokens from(int64_t slot) const {
    return {1,
            words_.data() + slot * slices_ * kSliceWords,
            runs_.data() + slot * slices_ * kSliceRuns,
            starts_.data() + slot,
            steps_.data() + slot,
            grains_.data() + slot};
  }

  int64_t first, last;

 private:
  void each_array(auto body) {
    body(words_.data(), slices_ * kSliceWords), body(runs_.data(), slices_ * kSliceRuns);
    body(starts_.data(), 1), body(steps_.data(), 1), body(grains_.data(), 1);
  }

  int slices_;
  Buffer<int32_t> words_, starts_;
  Buffer<TokenRun> runs_;
  Buffer<float> steps_;
  Buffer<TokenGrain> grains_;
};

class Convolver {
 public:
  Convolver(const Kernel&, const Convolution&, Threads);
  // Of these rows of the output, which are counted over all items.
  int64_t run(int64_t begin, int64_t end);

 private:
  int64_t source(int axis, int64_t output, int64_t tap) const;
  std::pair<int64_t, int64_t> input_rows(int64_t first, int64_t last) const;
  void weigh_taps();
  void pack(int64_t first);
  void multiply();
  void multiply_tile(int64_t first, int count, int first_filter, int last_filter);
  int64_t finish();

  const Kernel& kernel_;
  const Convolution& call_;
  const Image &in_, &out_;
  const Threads threads_;
  const int taps_;
  const bool is_doubled_;
  PackedRows& packed_;
  int64_t first_row_ = 0, rows_ = 0;  // Of the band's outputs, over all items.
  // [output][tap]: what each axis adds to a slot.
  std::vector<int64_t> slots_[kImageAxes];
  std::vector<float> bias_, tap_shares_, inverse_sizes_;
  WeightHeader filters_header_;
  CodedMatrix filters_;  // With one size for each filter, over all its taps.
  float *noises_ = nullptr, *staged_ = nullptr;  // Of the band. Planar outputs wait in the second.
};

PackedRows& thread_rows() {
  thread_local PackedRows rows;
  return rows;
}

Convolver::Convolver(const Kernel& kernel, const Convolution& call, Threads threads)
    : kernel_(kernel),
      call_(call),
      in_(call.in),
      out_(call.out),
      threads_(threads),
      taps_(call.windows[kDepth].taps * call.windows[kHeight].taps * call.windows[kWidth].taps),
      is_doubled_(call.windows[kWidth].is_doubled),
      packed_(thread_rows()),
      bias_(round_up(out_.channels, kMaxPanel) + kMaxPanel),
      filters_(call.codes) {
  if (call.bias) kernel.sample_row({call.bias, out_.channels}, 0, bias_.data());
  for (const int axis : {kDepth, kWidth}) {
    for (int64_t output = 0; output < out_.sizes[axis]; ++output) {
      for (int64_t tap = 0; tap < call.windows[axis].taps; ++tap) {
        const int64_t own = source(axis, output, tap);
        slots_[axis].push_back(own < 0 ? kPadding : own * (axis == kDepth ? in_.sizes[kWidth] : 1));
      }
    }
  }
  weigh_taps();
}

// Negative in the padding.
int64_t Convolver::source(int axis, int64_t output, int64_t tap) const {
  const Window& window = call_.windows[axis];
  const int64_t at =
      (output * window.stride + tap * window.dilation - window.padding) >> window.is_doubled;
  return at < in_.sizes[axis] ? at : -1;
}

// Those that these rows of outputs reach. Both are counted over all items.
std::pair<int64_t, int64_t> Convolver::input_rows(int64_t first, int64_t last) const {
  const Window& window = call_.windows[kHeight];
  const int64_t height = in_.sizes[kHeight], rows = out_.sizes[kHeight];
  const auto edge = [&](int64_t row, int64_t tap, int after) {
    const int64_t at = row % rows * window.stride + tap * window.dilation - window.padding;
    return row / rows * height + std::clamp<int64_t>((at >> window.is_doubled) + after, 0, height);
  };
  return {edge(first, 0, 0), edge(last - 1, window.taps - 1, 1)};
}

// A filter's noise is that of its pixels, each by its tap's usual share of the filter's size.
void Convolver::weigh_taps() {
  const int filters = round_up(out_.channels, kBand);
  const auto squared_size = [&](int tap, int filter) {
    const float inverse = call_.codes.inverse_sizes[int64_t{tap} * filters + filter];
    return inverse > 0 ? 1 / (inverse * inverse) : 0.0f;
  };
  std::vector<float> squares(filters);
  for (int tap = 0; tap < taps_; ++tap) {
    for (int i = 0; i < filters; ++i) squares[i] += squared_size(tap, i);
  }
  filters_header_ = *call_.codes.header, filters_header_.live_outputs = 0;
  for (const float own : squares) {
    inverse_sizes_.push_back(own > 0 ? 1 / std::sqrt(own) : 0);
    filters_header_.live_outputs += own > 0;
  }
  for (int tap = 0; tap < taps_; ++tap) {
    float sum = 0;
    for (int i = 0; i < filters; ++i)
      sum += squared_size(tap, i) * inverse_sizes_[i] * inverse_sizes_[i];
    tap_shares_.push_back(sum / std::max(1, filters_header_.live_outputs));
  }
  filters_.header = &filters_header_, filters_.outputs = out_.channels;
  filters_.inverse_sizes = inverse_sizes_.data();
}

int64_t Convolver::run(int64_t begin, int64_t end) {
  const int64_t all = end - begin, members = threads_.members();
  const int64_t row_bytes = out_.row_pixels() * out_.channels + in_.row_pixels() *
                                                                    in_.padded_channels() *
                                                                    call_.windows[kHeight].stride;
  const int64_t wanted = is_doubled_ ? kDoubledRows
                                     : std::max(ceil_div(kBandBytesPerThread * members, row_bytes),
                                                ceil_div(kTilePixels * members, out_.row_pixels()));
  const int64_t each = is_doubled_ ? wanted : ceil_div(all, ceil_div(all, wanted));
  int64_t most = 0, unresolved = 0;
  for (int64_t first = begin; first < end; first += each) {
    const auto [low, high] = input_rows(first, std::min(end, first + each));
    most = std::max(most, (high - low) * in_.row_pixels());
  }
  if (most >= 1 << 30) throw std::invalid_argument("a row of this image is too long");
  packed_.reset(call_.codes.slices, most);
  thread_local Buffer<float> noises, staged;
  noises.resize(each * out_.row_pixels()), noises_ = noises.data();
  if (out_.is_planar()) {
    staged.resize(each * out_.row_pixels() * out_.padded_channels()), staged_ = staged.data();
  }

  for (first_row_ = begin; first_row_ < end; first_row_ += each) {
    rows_ = std::min(each, end - first_row_);
    const auto [low, high] = input_rows(first_row_, first_row_ + rows_);
    slots_[kHeight].clear();
    for (int64_t row = first_row_; row < first_row_ + rows_; ++row) {
      const int64_t item = row / out_.sizes[kHeight];
      for (int64_t tap = 0; tap < call_.windows[kHeight].taps; ++tap) {
        const int64_t own = source(kHeight, row - item * out_.sizes[kHeight], tap);
        const int64_t slot = 1 + (item * in_.sizes[kHeight] + own - low) * in_.row_pixels();
        slots_[kHeight].push_back(own < 0 ? kPadding : slot);
      }
    }
    pack(packed_.advance(low * in_.row_pixels(), high * in_.row_pixels()));
    multiply();
    unresolved += finish();
  }
  return unresolved;
}

void Convolver::pack(int64_t first) {
  const int padded = in_.padded_channels(), chunk = std::max(in_.chunk(), 4);
  CodedMatrix whole = call_.codes;
  whole.inputs = padded;  // So the rows are used where they lie.
  const int64_t each = round_up(ceil_div(kFloatsPerJob / 2, padded), chunk);
  run_jobs(threads_, ceil_div(packed_.last - first, each), [&](int64_t job) {
    float *const rows = thread_pixels(in_, chunk), *const work = thread_work(call_.codes);
    const int64_t last = std::min(packed_.last, first + (job + 1) * each);
    for (int64_t pixel = first + job * each; pixel < last;) {
      int count = std::min<int64_t>(chunk, last - pixel);
      Matrix from = in_.run(pixel, count);
      if (in_.is_planar() || in_.has_steps() || in_.channels < padded) {
        kernel_.image.read(in_, pixel / in_.item_pixels(), from, count, rows);
        from = {reinterpret_cast<char*>(rows), Dtype::kFloat32, 4 * padded, 4};
      }
      kernel_.linear.pack_pixels(whole, from, packed_.from(1 + pixel - packed_.first), 0, count,
                                 work);
      pixel += count;
    }
  });
}

void Convolver::multiply() {
  const int64_t pixels = rows_ * out_.row_pixels(), members = threads_.members();
  const int64_t tile = is_doubled_ ? kDoubledRows * kDoubledColumns : kTilePixels;
  const int64_t group = is_doubled_ ? tile : kernel_.linear.group;
  const int64_t tiles = ceil_div(pixels, tile), groups = ceil_div(pixels, group);
  const int64_t panels = ceil_div(out_.channels, kMaxPanel);
  int64_t parts = std::min(panels, members == 1 ? 1 : ceil_div(members * kJobsPerThread, tiles));
  while (parts < panels && tiles * parts % members && tiles * parts < 4 * kJobsPerThread * members)
    ++parts;
  run_jobs(threads_, tiles * parts, [&](int64_t job) {
    const auto pixel_at = [&](int64_t i) { return std::min(pixels, groups * i / tiles * group); };
    const auto filter_at = [&](int64_t i) {
      return std::min<int64_t>(out_.channels, panels * i / parts * kMaxPanel);
    };
    const int64_t own = job % tiles, part = job / tiles;
    multiply_tile(pixel_at(own), pixel_at(own + 1) - pixel_at(own), filter_at(part),
                  filter_at(part + 1));
  });
}

// A tile's pixels are counted strip by strip. Unless pixels are doubled, the band is one strip.
void Convolver::multiply_tile(int64_t first, int count, int first_filter, int last_filter) {
  struct Scratch {
    Buffer<TapPixel> reads;
    Buffer<char*> outs;
    Buffer<const int64_t*> slots;
    Buffer<int64_t> places;
    Buffer<float> totals, noises;
    Buffer<int32_t> work;
    std::vector<int> tap_starts, read_of_slot;
  };
  thread_local Scratch own_scratch;
  Scratch& scratch = own_scratch;
  const int group = kernel_.linear.group;
  scratch.reads.resize(int64_t{taps_} * (count + group)), scratch.tap_starts.assign(1, 0);
  scratch.outs.resize(count), scratch.slots.resize(3 * count), scratch.places.resize(count);
  scratch.totals.resize((count + 1) * kMaxPanel), scratch.noises.resize(count);
  scratch.work.resize(group * (kMaxPanel + call_.codes.slices * kSliceWords));
  if (is_doubled_) scratch.read_of_slot.resize(packed_.last - packed_.first + 1);
  const int64_t** const slots = scratch.slots.data();
  const Window* const windows = call_.windows;

  const int64_t width = out_.sizes[kWidth], depth = out_.sizes[kDepth];
  const int64_t strip = is_doubled_ ? kDoubledColumns : width, strip_pixels = strip * depth * rows_;
  for (int i = 0; i < count;) {
    const int64_t left = (first + i) / strip_pixels * strip,
                  columns = std::min(strip, width - left);
    const int64_t within = (first + i) % strip_pixels, line = within / columns;
    const int64_t row = line / depth, frame = line % depth,
                  item = (first_row_ + row) / out_.sizes[kHeight];
    char* const start = out_.data + item * out_.strides[kItem] + frame * out_.strides[kDepth] +
                        (first_row_ + row - item * out_.sizes[kHeight]) * out_.strides[kHeight];
    for (int64_t x = left + within % columns; x < left + columns && i < count; ++x, ++i) {
      const int64_t place = scratch.places.data()[i] = line * width + x;
      scratch.outs.data()[i] =
          staged_ ? reinterpret_cast<char*>(staged_ + place * out_.padded_channels())
                  : start + x * out_.strides[kWidth];
      slots[3 * i] = &slots_[kDepth][frame * windows[kDepth].taps];
      slots[3 * i + 1] = &slots_[kHeight][row * windows[kHeight].taps];
      slots[3 * i + 2] = &slots_[kWidth][x * windows[kWidth].taps];
    }
  }

  // Padding and pixels of zeros are left out.
  const PackedTokens pixels = packed_.from(0);
  const uint16_t none = count;
  const float of_weights = call_.codes.header->noise;
  float* const noises = scratch.noises.data();
  std::fill_n(noises, count, 0.0f);
  TapPixel* const reads = scratch.reads.data();
  int used = 0;
  for (int tap = 0; tap < taps_; ++tap) {
    const int x = tap % windows[kWidth].taps,
              y = tap / windows[kWidth].taps % windows[kHeight].taps;
    const int z = tap / windows[kWidth].taps / windows[kHeight].taps, start = used;
    const float share = tap_shares_[tap];
    for (int i = 0; i < count; ++i) {
      const int64_t slot = slots[3 * i][z] + slots[3 * i + 1][y] + slots[3 * i + 2][x];
      if (slot < 0 || pixels.steps[slot] == 0) continue;
      noises[i] += share * (pixels.grains[slot].squared_step +
                            pixels.grains[slot].squared_norm * of_weights);
      if (is_doubled_) {
        int& earlier = scratch.read_of_slot[slot];
        if (earlier >= start && earlier < used && reads[earlier].slot == slot) {
          *std::ranges::find(reads[earlier].targets, none) = i;
          continue;
        }
        earlier = used;
      }
      reads[used++] = {int32_t(slot), {uint16_t(i), none, none, none}};
    }
    while ((used - start) % group) reads[used++] = {0, {none, none, none, none}};
    scratch.tap_starts.push_back(used);
  }
  for (int i = 0; first_filter == 0 && i < count; ++i)
    noises_[scratch.places.data()[i]] = noises[i] / 12;

  const FloatMode mode(Subnormals::kFlush);
  kernel_.claim_registers();
  kernel_.linear.multiply_patches({&call_.codes, pixels, taps_, is_doubled_ ? kMostTargets : 1,
                                   reads, scratch.tap_starts.data(), count, scratch.outs.data(),
                                   staged_ ? Dtype::kFloat32 : out_.dtype, first_filter,
                                   last_filter, bias_.data(), scratch.totals.data(),
                                   scratch.work.data()});
  kernel_.release_registers();
}

// Checks the band's outputs, and writes them if they are planar.
int64_t Convolver::finish() {
  const int padded = out_.padded_channels();
  const int64_t pixels = rows_ * out_.row_pixels(), before = first_row_ * out_.row_pixels();
  const int64_t each = round_up(ceil_div(kFloatsPerJob, padded), out_.chunk());
  std::atomic<int64_t> unresolved = 0;
  run_jobs(threads_, ceil_div(pixels, each), [&](int64_t job) {
    const int64_t last = std::min(pixels, (job + 1) * each);
    for (int64_t pixel = job * each; pixel < last;) {
      int count = staged_ ? std::min<int64_t>(out_.chunk(), last - pixel) : last - pixel;
      Matrix rows = out_.run(before + pixel, count);
      if (staged_) {
        kernel_.image.write(staged_ + pixel * padded, count, out_, rows);
        rows = {reinterpret_cast<char*>(staged_ + pixel * padded), Dtype::kFloat32, 4 * padded, 4};
      }
      for (int i = 0; i < count; ++i, ++pixel) {
        const float noise = noises_[pixel];
        const bool is_resolved =
            std::isfinite(noise) &&
            (noise == 0 || kernel_.linear.has_signal(filters_, rows.from(i),
                                                     call_.noise_limit / std::sqrt(noise)));
        if ((call_.unresolved[before + pixel] = !is_resolved)) ++unresolved;
      }
    }
  });
  return unresolved;
}

}  // namespace

int64_t run_convolution(const Kernel& kernel, const Convolution& call, Threads threads) {
  int64_t rows = round_up(call.out.channels, kBand);
  for (const Window& x : call.windows) {
    if (x.taps < 1 || x.stride < 1 || x.dilation < 1 || x.padding < 0 ||
        std::max({x.taps, x.stride, x.dilation, x.padding}) > 1 << 24 ||
        (rows *= x.taps) > 1 << 30) {
      throw std::invalid_argument("a convolution's window is empty or too large");
    }
  }
  if (call.codes.bits != 8 || call.codes.is_centred || call.codes.outputs != rows ||
      call.codes.inputs != call.in.channels || call.in.sizes[kItem] != call.out.sizes[kItem]) {
    throw std::invalid_argument("a tensor does not fit the weights of its convolution");
  }
  const int64_t all = call.out.sizes[kItem] * call.out.sizes[kHeight], members = threads.members();
  const Window& window = call.windows[kHeight];
  std::atomic<int64_t> unresolved = 0;
  const auto run = [&](int64_t part, int64_t parts, Threads own) {
    unresolved += Convolver(kernel, call, own).run(all * part / parts, all * (part + 1) / parts);
  };
  // Rows of a thread's own never leave its cache, but it reads all the weights and packs a halo.
  if (call.out.pixels() >= kTilePixels * members &&
      all >= members * window.taps * window.dilation) {
    run_tasks(threads, members, [&](int64_t part, Threads own) { run(part, members, own); });
  } else {
    keep_together(threads, [&](Threads team) { run(0, 1, team); });
  }
  return unresolved;
}

}  // namespace attn8
