// What one query head needs to know of each group of keys, beyond its mean.
//
// A key k in a group with mean m scores q.m + c.(k - m) + (q - c).(k - m), where c is the centre of
// the queries. The group's tilt bounds the second term. The third is at most the query's reach
// times the group's radius: the lengths of its two factors, once their channels are balanced.
#pragma once

#include "tolerance/sample.h"

namespace attn8 {

class Groups {
 public:
  void describe(const Arranged&, int64_t member, const Sample& probe, const Team&);

  // The log of a group's likely weight over that of its mean key.
  const float* lifts() const { return lifts_.data(); }
  // That, and the log of how much its scores and its values differ, which is what pooling misses.
  const float* stakes() const { return stakes_.data(); }
  const float* tilts() const { return tilts_.data(); }
  const float* radii() const { return radii_.data(); }
  const float* reach() const { return reach_.data(); }  // By query slot.
  // By key slot: the log of how much more than its weight a key counts, for its large value.
  const float* loudness() const { return loudness_.data(); }

 private:
  void measure_loudness(const Arranged&);

  std::vector<float> lifts_, stakes_, tilts_, radii_, reach_, loudness_;
};

// Whether the probe leaves hope that half of the keys can be pooled within this relative error.
bool may_pool(const Arranged&, const Sample& probe, double error);

}  // namespace attn8
