// Attention for a few queries, straight from the cache as it is stored, at the speed of memory.
#pragma once

#include <utility>

#include "cpu/kernels/attention/loads.h"

namespace colibri::cpu::COLIBRI_ISA {

template <typename Stored, Index kCount>
class DirectAttention {
 public:
  using Number = Stored;
  static constexpr Index kQueries = kCount;
  static constexpr const char* kName = "direct_attention";

  static void arrange(const float* q, Index query, Index key_dim, float* arranged) {
    std::copy_n(q, key_dim, arranged + query * key_dim);
  }

  static Index value_at(Index query, Index column, Index value_dim) {
    return query * value_dim + column;
  }

  static void attend(const Attention& op, const float* queries,
                     const Block<kQueries, Number>& block, Sums<kQueries> sums) {
    const Index value_dim = op.value_dim();
    // Small steps, and some of them in the softmax, so that memory is never left idle.
    const Index score_steps = ceil_div(block.count, kKeys) * ceil_div(op.key_dim(), kPageGroup);
    const Index blend_steps = ceil_div(block.count, kStepValues) * ceil_div(value_dim, kColumns);
    ReadAhead ahead(block.following, score_steps + kSoftenSteps * kQueries + blend_steps);
    alignas(64) Weights weights;
    score(op, queries, block, ahead, weights);
    for (Index query = 0; query < kQueries; ++query) {
      soften(block, query, weights[query], ahead, sums);
    }
    Index column = 0;
    // A vector of codes must lie within one group.
    if (!kScaled || op.value_offset % kWideLanes == 0) {
      for (; column + kColumns <= value_dim; column += kColumns) {
        blend<Wide, kColumns / kWideLanes>(op, block, weights, column, ahead, sums.values);
      }
    }
    for (; column < value_dim; column += kWidth) {
      blend<Floats, 1>(op, block, weights, column, ahead, sums.values);
    }
  }

  static void rescale(const float* added, const float* new_factors, const float* old_factors,
                      Index value_dim, float* values) {
    for (Index query = 0; query < kQueries; ++query) {
      const Floats new_factor = splat(new_factors[query]);
      const Floats old_factor = splat(old_factors[query]);
      for (Index i = query * value_dim; i < (query + 1) * value_dim; i += kWidth) {
        store(values + i, fma(load(added + i), new_factor, load(values + i) * old_factor));
      }
    }
  }

 private:
  static constexpr bool kScaled = std::is_same_v<Number, std::int8_t>;
  // Eight vectors of partial sums are joined into one of scores.
  static constexpr int kKeyVectors = kWidth / kQueries;
  static constexpr int kKeys = kKeyVectors * kSideBySide;
  // Of the values, at once. Their sums take half of the registers, at most.
  static constexpr Index kColumns = std::min<Index>(4, kWideLanes / kQueries) * kWideLanes;
  static constexpr Index kStepValues = 4;  // positions for each step of reading ahead
  static constexpr Index kSoftenSteps = 3;
  using Weights = float[kQueries][kAttentionBlock];

  // One step of the butterfly, on two vectors that hold runs of kRun partial sums.
  template <int kRun, int... kLane>
  static Wide fold(Wide a, Wide b, std::integer_sequence<int, kLane...>) {
    constexpr int kHalf = kRun / 2;
    return __builtin_shufflevector(a, b, (kLane / kHalf * kRun + kLane % kHalf)...) +
           __builtin_shufflevector(a, b, (kLane / kHalf * kRun + kLane % kHalf + kHalf)...);
  }

  // The total of each run of eight lanes in kVectors vectors, once kVectors is 8.
  template <int kVectors>
  [[gnu::always_inline]] static Wide join_runs(const Wide* sums) {
    if constexpr (kVectors == 1) {
      return *sums;
    } else {
      return fold<2 * kWidth / kVectors>(join_runs<kVectors / 2>(sums),
                                         join_runs<kVectors / 2>(sums + kVectors / 2),
                                         std::make_integer_sequence<int, kWideLanes>());
    }
  }

  static void score(const Attention& op, const float* queries, const Block<kQueries, Number>& block,
                    ReadAhead& ahead, Weights& scores) {
    const Index key_dim = op.key_dim();
    const Index whole = block.count / kKeys * kKeys;
    for (Index t = 0; t < whole; t += kKeys) {
      score_keys(op, queries, key_dim, block.entries, t, kKeys, ahead, scores);
    }
    if (whole < block.count) {
      score_keys(op, queries, key_dim, block.entries, whole, block.count - whole, ahead, scores);
    }
  }

  // kKeys positions from `first`. Those past `count` repeat the last.
  [[gnu::always_inline]] static void score_keys(const Attention& op, const float* queries,
                                                Index key_dim, Entries<Number> entries, Index first,
                                                Index count, ReadAhead& ahead, Weights& scores) {
    const Index entry = op.pages.entry;
    const Index groups = ceil_div(entry, kPageGroup);
    const auto left = [&](Index j) { return first + std::min(j * kSideBySide, count - 1); };
    const auto right = [&](Index j) { return first + std::min((j + 1) * kSideBySide, count) - 1; };
    Wide sums[kQueries * kKeyVectors] = {};
    Wide scales[kKeyVectors] = {};
    for (Index i = 0; i < key_dim; i += kWidth) {
      if (i % kPageGroup == 0) {
        ahead.step();
      }
      if (kScaled && i % kPageGroup == 0) {
        const float* group = entries.scales + i / kPageGroup;
#pragma GCC unroll 4
        for (int j = 0; j < kKeyVectors; ++j) {
          scales[j] = side_by_side(group[left(j) * groups], group[right(j) * groups]);
        }
      }
      const Number* column = entries.numbers + i;
#pragma GCC unroll 4
      for (int j = 0; j < kKeyVectors; ++j) {
        Wide keys = side_by_side(column + left(j) * entry, column + right(j) * entry);
        if constexpr (kScaled) {
          keys *= scales[j];
        }
#pragma GCC unroll 4
        for (int query = 0; query < kQueries; ++query) {
          Wide& sum = sums[query * kKeyVectors + j];
          sum = fma(load_repeated(queries + query * key_dim + i), keys, sum);
        }
      }
    }
    float joined[kQueries][kKeys];
    store(joined, join_runs<kWidth>(sums) * op.scale);
    for (int query = 0; query < kQueries; ++query) {
      std::memcpy(scores[query] + first, joined[query], sizeof(joined[query]));
    }
  }

  // Turns one query's scores into weights.
  static void soften(const Block<kQueries, Number>& block, Index query, float* weights,
                     ReadAhead& ahead, Sums<kQueries> sums) {
    ahead.step();
    const Index padded = round_up(block.count, kHeadPartials);
    block.mask(query, padded, weights, 1);
    Floats highest = splat(-INFINITY);
    for (Index t = 0; t < padded; t += kWidth) {
      const Floats scores = load(weights + t);
      highest = scores > highest ? scores : highest;
    }
    float best = highest[0];
    for (int lane = 1; lane < kWidth; ++lane) {
      best = highest[lane] > best ? highest[lane] : best;
    }
    const float shift = block.seen[query] > 0 ? best : 0.0f;
    for (Index t = 0; t < padded; t += kWideLanes) {
      store(weights + t, load<Wide>(weights + t) - shift);
    }
    ahead.step();
    exponentiate(weights, padded);
    ahead.step();
    constexpr int kVectors = kHeadPartials / kWidth;
    Floats partials[kVectors] = {};
    for (Index t = 0; t < padded; t += kHeadPartials) {
      for (int j = 0; j < kVectors; ++j) {
        partials[j] += load(weights + t + j * kWidth);
      }
    }
    sums.best[query] = best;
    sums.total[query] = join_lanes(join_vectors<kVectors>(partials));
  }

  // kVectors of the weighted values, from `column` on.
  template <typename Vector, int kVectors>
  static void blend(const Attention& op, const Block<kQueries, Number>& block,
                    const Weights& weights, Index column, ReadAhead& ahead, float* out) {
    constexpr Index kLanes = sizeof(Vector) / sizeof(float);
    const Index entry = op.pages.entry;
    const Index groups = ceil_div(entry, kPageGroup);
    const Index first = op.value_offset + column;
    const Number* values = block.entries.numbers + first;
    Vector sums[kQueries][kVectors] = {};
    for (Index t = 0; t < block.count; ++t, values += entry) {
      if (t % kStepValues == 0) {
        ahead.step();
      }
#pragma GCC unroll 4
      for (int j = 0; j < kVectors; ++j) {
        Vector value;
        if constexpr (kLanes == kWideLanes) {
          value = load_wide(values + j * kLanes);
        } else {
          value = load_eight(values + j * kLanes);
        }
        if constexpr (kScaled) {
          value *= block.entries.scales[t * groups + (first + j * kLanes) / kPageGroup];
        }
#pragma GCC unroll 4
        for (int query = 0; query < kQueries; ++query) {
          sums[query][j] = fma(broadcast<Vector>(weights[query][t]), value, sums[query][j]);
        }
      }
    }
#pragma GCC unroll 4
    for (int query = 0; query < kQueries; ++query) {
#pragma GCC unroll 4
      for (int j = 0; j < kVectors; ++j) {
        store(out + query * op.value_dim() + column + j * kLanes, sums[query][j]);
      }
    }
  }
};

}  // namespace colibri::cpu::COLIBRI_ISA
