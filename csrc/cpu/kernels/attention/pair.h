// Attention for one or two queries, at the speed of memory. A vector holds eight columns.
#pragma once

#include "cpu/kernels/attention/block.h"

namespace colibri::cpu::COLIBRI_ISA {

template <typename Stored>
class PairAttention {
 public:
  using Number = Stored;
  static constexpr Index kQueries = 2;
  static constexpr const char* kName = "pair_attention";

  static void arrange(const float* q, Index query, Index key_dim, float* arranged) {
    std::copy_n(q, key_dim, arranged + query * key_dim);
  }

  static Index value_at(Index query, Index column, Index value_dim) {
    return query * value_dim + column;
  }

  static void attend(const Attention& op, const float* queries,
                     const Block<kQueries, Number>& block, Sums<kQueries> sums) {
    const Index value_dim = op.value_dim();
    ReadAhead ahead(block.following,
                    ceil_div(block.count, kKeys) * (1 + ceil_div(value_dim, kColumns)));
    Weights weights;
    score(op, queries, block, ahead, weights);
    for (Index query = 0; query < kQueries; ++query) {
      soften(block, query, weights[query], sums);
    }
    Index column = 0;
    for (; column + kColumns <= value_dim; column += kColumns) {
      blend<kColumns / kWidth>(op, block, weights, column, ahead, sums.values);
    }
    for (; column < value_dim; column += kWidth) {
      blend<1>(op, block, weights, column, ahead, sums.values);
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
  static constexpr int kKeys = kWidth / kQueries;
  static constexpr Index kColumns = 4 * kWidth;
  using Weights = float[kQueries][kAttentionBlock];

  static Floats load_eight(const float* numbers) { return load(numbers); }
  static Floats load_eight(const Half* numbers) { return load_f16(numbers); }

  static void score(const Attention& op, const float* queries, const Block<kQueries, Number>& block,
                    ReadAhead& ahead, Weights& scores) {
    const Index key_dim = op.key_dim();
    for (Index t = 0; t < block.count; t += kKeys) {
      ahead.step();
      const Number* keys[kKeys];
      for (int j = 0; j < kKeys; ++j) {
        keys[j] = block.entries + std::min(t + j, block.count - 1) * op.pages.entry;
      }
      Floats sums[kWidth] = {};
      for (Index i = 0; i < key_dim; i += kWidth) {
        const Floats first = load(queries + i);
        const Floats second = load(queries + key_dim + i);
        for (int j = 0; j < kKeys; ++j) {
          const Floats key = load_eight(keys[j] + i);
          sums[j] = fma(first, key, sums[j]);
          sums[kKeys + j] = fma(second, key, sums[kKeys + j]);
        }
      }
      transpose(sums);
      const Floats both = join_vectors<kWidth>(sums) * op.scale;
      store(scores[0] + t, __builtin_shufflevector(both, both, 0, 1, 2, 3));
      store(scores[1] + t, __builtin_shufflevector(both, both, 4, 5, 6, 7));
    }
  }

  // Turns one query's scores into weights.
  static void soften(const Block<kQueries, Number>& block, Index query, float* weights,
                     Sums<kQueries> sums) {
    const Index padded = round_up(block.count, kHeadPartials);
    std::fill(weights + block.seen[query], weights + padded, -INFINITY);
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
    for (Index t = 0; t < padded; t += kWidth) {
      store(weights + t, load(weights + t) - shift);
    }
    exponentiate(weights, padded);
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

  // Columns [column, column + 8 * kVectors) of the weighted values.
  template <int kVectors>
  static void blend(const Attention& op, const Block<kQueries, Number>& block,
                    const Weights& weights, Index column, ReadAhead& ahead, float* out) {
    Floats sums[kQueries][kVectors] = {};
    const Number* values = block.entries + op.value_offset + column;
    for (Index t = 0; t < block.count; ++t, values += op.pages.entry) {
      if (t % kKeys == 0) {
        ahead.step();
      }
      const Floats first = splat(weights[0][t]);
      const Floats second = splat(weights[1][t]);
      for (int j = 0; j < kVectors; ++j) {
        const Floats value = load_eight(values + j * kWidth);
        sums[0][j] = fma(first, value, sums[0][j]);
        sums[1][j] = fma(second, value, sums[1][j]);
      }
    }
    for (int j = 0; j < kVectors; ++j) {
      store(out + column + j * kWidth, sums[0][j]);
      store(out + op.value_dim() + column + j * kWidth, sums[1][j]);
    }
  }
};

}  // namespace colibri::cpu::COLIBRI_ISA
