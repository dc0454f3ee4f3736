// What the attention kernels share.
//
// A kernel takes a tile of queries through one block of the cache at a time. It offers:
//   kQueries   the most queries in a tile;
//   Number     what it reads the cache as;
//   arrange    copies the queries in the order that it reads them;
//   attend     computes one block's Sums, which depend on no other block;
//   rescale    merges a block's weighted values into those of the earlier blocks;
//   value_at   where a query's column lies among the weighted values.
#pragma once

#include "cpu/kernels/pages.h"
#include "cpu/kernels/wide.h"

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

template <typename Number>
struct Entries {
  const Number* numbers;
  const float* scales = nullptr;  // [position, group], if the numbers are 8-bit codes
};

template <Index kQueries, typename Number = float>
struct Block {
  // Adds the bias to a query's scores, which lie `step` apart, and rules out what it does not see.
  void mask(Index query, Index padded, float* scores, Index step) const {
    for (Index t = 0; t < skipped[query]; ++t) {
      scores[t * step] = -INFINITY;
    }
    const Index first_biased = std::max<Index>(skipped[query], distance[query] + 1 - bias_extent);
    for (Index t = first_biased; t < seen[query]; ++t) {
      scores[t * step] += biases[query][distance[query] - t];
    }
    for (Index t = seen[query]; t < padded; ++t) {
      scores[t * step] = -INFINITY;
    }
  }

  Entries<Number> entries;
  Index count;           // up to the last position that any query sees
  ConstBytes following;  // the entries to fetch meanwhile, from the next page
  // A query sees the positions from `skipped` up to `seen`. Both are 0 if it sees none.
  std::int32_t skipped[kQueries];
  std::int32_t seen[kQueries];
  Index distance[kQueries];  // back from each query to the block's first position
  const float* biases[kQueries];
  Index bias_extent;
};

// Fetches the next block in the order of its addresses, a little at each step of the work on this
// one. The kernels jump between entries, which the hardware's own prefetch does not follow well.
class ReadAhead {
 public:
  ReadAhead(ConstBytes following, Index steps)
      : following_(following), step_bytes_(ceil_div(std::ssize(following), steps)) {}

  void step() {
    constexpr Index kLineBytes = 64;
    constexpr int kSecondLevel = 2;  // a block is larger than the first
    due_ = std::min<Index>(due_ + step_bytes_, std::ssize(following_));
    for (; fetched_ < due_; fetched_ += kLineBytes) {
      __builtin_prefetch(following_.data() + fetched_, 0, kSecondLevel);
    }
  }

 private:
  ConstBytes following_;
  Index step_bytes_;
  Index due_ = 0;
  Index fetched_ = 0;
};

[[gnu::flatten]] inline void exponentiate(float* values, Index count) {
  for (Index i = 0; i < count; ++i) {
    values[i] = cb_exp(values[i]);
  }
}

}  // namespace colibri::cpu::COLIBRI_ISA
