#include "core/sampling.h"

#include <algorithm>
#include <cstring>
#include <functional>
#include <limits>
#include <memory>
#include <numbers>
#include <numeric>
#include <random>
#include <vector>

#include "core/errors.h"

namespace colibri {
namespace {

// A draw picks a block and then a token in it, since a running sum does not vectorise.
constexpr Index kBlock = 512;

constexpr Index kLanes = 4;  // as every processor has
using Lanes = float __attribute__((vector_size(kLanes * sizeof(float))));

Lanes load(const float* source) {
  Lanes lanes;
  std::memcpy(&lanes, source, sizeof(lanes));
  return lanes;
}

float largest_of(std::span<const float> values) {
  constexpr Index kSideBySide = 16;
  Lanes largest[kSideBySide / kLanes];
  std::ranges::fill(largest, Lanes{} + values[0]);
  Index i = 0;
  while (i + kSideBySide <= std::ssize(values)) {
    for (Lanes& lanes : largest) {
      const Lanes next = load(values.data() + i);
      lanes = lanes > next ? lanes : next;
      i += kLanes;
    }
  }
  float result = values[0];
  for (Index lane = 0; lane < kSideBySide; ++lane) {
    result = std::max(result, largest[lane / kLanes][lane % kLanes]);
  }
  for (const float value : values.subspan(i)) {
    result = std::max(result, value);
  }
  return result;
}

// e^x for x <= 0, to a part in 100,000, and zero where that would be subnormal and slow.
// cb_exp needs fma, which is a library call in code that is built for every x86 processor.
float exponential(float x) {
  constexpr float kLowest = -86.0f;
  constexpr float kRounder = 12582912.0f;  // adding it leaves the nearest integer in the low bits
  const float shifted = x * std::numbers::log2e_v<float> + kRounder;
  const float rest = x - (shifted - kRounder) * std::numbers::ln2_v<float>;
  float series = 1.0f / 120;  // Taylor's
  for (const float coefficient : {1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f}) {
    series = series * rest + coefficient;
  }
  const auto exponent = __builtin_bit_cast(std::uint32_t, shifted) << 23;
  const auto bits = __builtin_bit_cast(std::uint32_t, series) + exponent;
  return x > kLowest ? __builtin_bit_cast(float, bits) : 0.0f;
}

// Probabilities, scaled so that the likeliest token has exactly 1.
std::unique_ptr<float[]> weights_of(std::span<const float> logits, double temperature) {
  const float largest = largest_of(logits);
  const float factor = std::min<double>(1 / temperature, std::numeric_limits<float>::max());
  std::unique_ptr<float[]> weights(new float[logits.size()]);
  for (std::size_t id = 0; id < logits.size(); ++id) {
    weights[id] = exponential((logits[id] - largest) * factor);
  }
  return weights;
}

// The weight of those of `count` tokens for which compare(logit, bound) holds.
template <typename Compare>
float weight_where(const float* logits, const float* weights, Index count, Compare compare,
                   float bound) {
  constexpr Index kSums = 4;  // so that one addition need not wait for the last
  Lanes sums[kSums] = {};
  Index i = 0;
  while (i + kSums * kLanes <= count) {
    for (Lanes& sum : sums) {
      sum += compare(load(logits + i), bound) ? load(weights + i) : Lanes{};
      i += kLanes;
    }
  }
  const Lanes joined = (sums[0] + sums[1]) + (sums[2] + sums[3]);
  float total = (joined[0] + joined[1]) + (joined[2] + joined[3]);
  for (; i < count; ++i) {
    total += compare(logits[i], bound) ? weights[i] : 0.0f;
  }
  return total;
}

// The index at which the running sum passes `share` of the total. Its weight is not zero.
Index index_at(std::span<const float> weights, double share) {
  const double target = share * std::accumulate(weights.begin(), weights.end(), 0.0);
  double running = 0;
  Index index = 0;
  for (; index + 1 < std::ssize(weights); ++index) {
    running += weights[index];
    if (running > target) {
      break;
    }
  }
  return index;
}

// The tokens that rank before some place, which only ever moves forward.
class Leaders {
 public:
  Leaders(std::span<const float> logits, std::span<const float> weights)
      : logits_(logits), weights_(weights), blocks_((logits.size() + kBlock - 1) / kBlock, 1.0f) {}

  // Keeps the tokens above `logit`, and those that equal it below `id`. Returns their weight.
  double keep_before(float logit, Index id) {
    logit_ = logit;
    id_ = id;
    for (Index block = 0; block < std::ssize(blocks_); ++block) {
      if (blocks_[block] != 0) {
        blocks_[block] = weigh(block * kBlock, end_of(block));
      }
    }
    return std::accumulate(blocks_.begin(), blocks_.end(), 0.0);
  }

  Index draw(std::mt19937_64& random) const {
    // std::uniform_real_distribution differs among standard libraries.
    const auto uniform = [&] { return static_cast<double>(random() >> 11) * 0x1p-53; };
    const Index block = index_at(blocks_, uniform());
    const Index first = block * kBlock;
    std::vector<float> kept(end_of(block) - first);
    for (Index id = first; id < end_of(block); ++id) {
      const bool leads = id < id_ ? logits_[id] >= logit_ : logits_[id] > logit_;
      kept[id - first] = leads ? weights_[id] : 0.0f;
    }
    return first + index_at(kept, uniform());
  }

 private:
  Index end_of(Index block) const {
    return std::min<Index>((block + 1) * kBlock, std::ssize(logits_));
  }

  float weigh(Index first, Index end) const {
    const Index split = std::clamp(id_, first, end);
    const float* logits = logits_.data();
    const float* weights = weights_.data();
    return weight_where(logits + first, weights + first, split - first, std::greater_equal(),
                        logit_) +
           weight_where(logits + split, weights + split, end - split, std::greater(), logit_);
  }

  std::span<const float> logits_;
  std::span<const float> weights_;
  std::vector<float> blocks_;  // the kept weight in each; once zero, it is not weighed again
  float logit_ = 0;
  Index id_ = 0;
};

}  // namespace

bool all_finite(std::span<const float> logits) {
  constexpr std::uint32_t kExponent = 0x7F800000;
  std::uint32_t found = 0;  // with no early exit, the loop is vectorised
  for (const float logit : logits) {
    found |= (__builtin_bit_cast(std::uint32_t, logit) & kExponent) == kExponent;
  }
  return found == 0;
}

// Top-p is by rejection: one pass weighs the tokens that rank before the one drawn, which tells
// whether it is in the nucleus. If not, none behind it is either, so the next draw is among those
// just weighed. That takes about 1 - ln(top_p) rounds.
Index draw_token(std::span<const float> logits, double temperature, const TokenFilters& filters,
                 std::uint64_t seed) {
  require(!logits.empty() && temperature > 0, "draw_token", "logits and a positive temperature");
  const Index last = filters.last_of_top_k.value_or(0);
  require(0 <= last && last < std::ssize(logits), "draw_token", "an id in the vocabulary, got ",
          last);
  const auto weights = weights_of(logits, temperature);
  Leaders leaders(logits, {weights.get(), logits.size()});
  const float lowest =
      filters.last_of_top_k ? logits[last] : -std::numeric_limits<float>::infinity();
  const double nucleus = filters.top_p * leaders.keep_before(lowest, last + 1);
  if (const float min_p = filters.min_p; min_p > 0) {
    for (float& weight : std::span(weights.get(), logits.size())) {
      weight = weight < min_p ? 0.0f : weight;
    }
    leaders.keep_before(lowest, last + 1);
  }
  std::mt19937_64 random(seed);
  if (filters.top_p >= 1) {
    return leaders.draw(random);
  }
  while (true) {
    const Index id = leaders.draw(random);
    const double before = leaders.keep_before(logits[id], id);
    if (before < nucleus || !(before > 0)) {
      return id;
    }
  }
}

}  // namespace colibri
