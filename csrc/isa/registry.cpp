#include "isa/registry.h"

#include <algorithm>
#include <stdexcept>
#include <string_view>
#include <vector>

#include "isa/features.h"
#include "isa/listed.h"

namespace attn8 {
namespace {

bool has_all(std::string_view features) {
  for (size_t begin = 0, end; begin < features.size(); begin = end + 1) {
    end = std::min(features.find(' ', begin), features.size());
    if (!has_feature(features.substr(begin, end - begin))) return false;
  }
  return true;
}

}  // namespace

std::span<const InstructionSet> instruction_sets() {
  static const std::vector<InstructionSet> sets = [] {
    std::vector<InstructionSet> found;
    for (const Listed& x : kListed) found.push_back({x.name, x.kernel, has_all(x.features)});
    return found;
  }();
  return sets;
}

const Kernel& find_kernel(const std::string& name) {
  for (const InstructionSet& set : instruction_sets()) {
    if (set.name == name && set.runnable()) return *set.kernel;
  }
  throw std::invalid_argument("no kernel named '" + name + "' runs on this CPU");
}

}  // namespace attn8
