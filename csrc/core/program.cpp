#include "core/program.h"

#include <stdexcept>

namespace attn8 {

Program::Program(std::vector<Part> parts, int arrays)
    : parts_(std::move(parts)), is_appended_(arrays) {
  for (const auto& [stage, own] : parts_) {
    for (const int array : own) {
      if (array < 0 || array >= arrays) throw std::invalid_argument("a stage lacks a tensor");
    }
    for (const Step& step : stage.steps()) {
      if (step.op == Op::kAppend) is_appended_[own.at(step.index)] = true;
    }
    layers_ += stage.layers(), attentions_ += stage.attentions();
  }
}

std::optional<std::vector<int64_t>> Program::run(const StageCall& call, Callback<> poll,
                                                 Threads threads) const {
  if (std::ssize(call.arrays) != arrays() ||
      !(call.precisions.empty() || std::ssize(call.precisions) == attentions_)) {
    throw std::invalid_argument("a program takes other tensors, or other precisions");
  }
  std::vector<Array> arrays;
  const auto call_of = [&](const Part& part, int64_t& attention) {
    arrays.clear();
    for (const int array : part.arrays) arrays.push_back(call.arrays[array]);
    StageCall own = call;
    own.arrays = arrays;
    if (!own.precisions.empty())
      own.precisions = own.precisions.subspan(attention, part.stage.attentions());
    attention += part.stage.attentions();
    return own;
  };
  for (int64_t attention = 0; const Part& part : parts_) {
    if (!part.stage.fits(call_of(part, attention))) return std::nullopt;
  }
  std::vector<std::atomic<int64_t>> widened(layers_);
  keep_together(threads, [&](Threads team) {
    for (int64_t attention = 0, layer = 0; const Part& part : parts_) {
      if (&part != parts_.data()) poll();
      part.stage.run(call_of(part, attention), widened.data() + layer, team);
      layer += part.stage.layers();
    }
  });
  return std::vector<int64_t>(widened.begin(), widened.end());
}

}  // namespace attn8
