// What the attention kernels share.
//
// A kernel takes a tile of queries through one block of the cache at a time. It offers:
//   kQueries   the most queries in a tile;
//   arrange    copies the queries in the order that it reads them;
//   attend     computes one block's Sums, which depend on no other block;
//   rescale    merges a block's weighted values into those of the earlier blocks;
//   value_at   where a query's column lies among the weighted values.
#pragma once

#include "cpu/kernels/kernels.h"

namespace colibri::cpu::COLIBRI_ISA {

// The softmax of a tile over one block or several, not yet divided by its total.
template <Index kQueries>
struct Sums {
  static Index size(Index value_dim) { return round_up((2 + value_dim) * kQueries, 32); }

  explicit Sums(float* memory)
      : best(memory), total(memory + kQueries), values(memory + 2 * kQueries) {}

  float* best;    // the highest score of each query
  float* total;   // its sum of exp(score - best)
  float* values;  // and the values, weighted likewise
};

template <Index kQueries>
struct Block {
  const float* entries;
  Index count;                  // positions that any query sees
  Index following;              // positions of the next block that any query sees
  std::int32_t seen[kQueries];  // by each query; 0 if it lies before the block
};

// Fetches the next block, a little at each step of the work on this one. The kernels jump between
// entries, which the hardware's own prefetch does not follow well. Memory serves a core faster
// in several streams than in one.
class ReadAhead {
 public:
  template <Index kQueries>
  ReadAhead(const Attention& op, const Block<kQueries>& block, Index steps)
      : next_(block.entries + block.count * op.cache.cols),
        stream_floats_(block.following * op.cache.cols / kStreams),
        step_floats_(ceil_div(stream_floats_, steps)) {}

  void step() {
    constexpr Index kLineFloats = 16;
    constexpr int kSecondLevel = 2;  // a block is larger than the first
    due_ = std::min(due_ + step_floats_, stream_floats_);
    for (; fetched_ < due_; fetched_ += kLineFloats) {
      for (Index stream = 0; stream < kStreams; ++stream) {
        __builtin_prefetch(next_ + stream * stream_floats_ + fetched_, 0, kSecondLevel);
      }
    }
  }

 private:
  static constexpr Index kStreams = 4;

  const float* next_;
  Index stream_floats_;
  Index step_floats_;
  Index due_ = 0;
  Index fetched_ = 0;
};

[[gnu::flatten]] inline void exponentiate(float* values, Index count) {
  for (Index i = 0; i < count; ++i) {
    values[i] = cb_exp(values[i]);
  }
}

}  // namespace colibri::cpu::COLIBRI_ISA
