// Attention for many queries, at the speed of arithmetic.
//
// A vector holds a query in each lane, and a number from the cache is broadcast to meet them. So no
// sum crosses lanes, the softmax included, and scores and weighted values share one register tile.
#pragma once

#include "cpu/kernels/attention/block.h"

namespace colibri::cpu::COLIBRI_ISA {

template <int kVectors>
class TiledAttention {
 public:
  using Number = float;
  static constexpr Index kQueries = kVectors * kWideLanes;
  static constexpr const char* kName = "tiled_attention";

  // As [partial sum, its term, query].
  static void arrange(const float* q, Index query, Index key_dim, float* arranged) {
    for (Index partial = 0; partial < kWidth; ++partial) {
      for (Index i = partial; i < key_dim; i += kWidth, arranged += kQueries) {
        arranged[query] = q[i];
      }
    }
  }

  static Index value_at(Index query, Index column, Index) { return column * kQueries + query; }

  static void attend(const Attention& op, const float* queries, const Block<kQueries>& block,
                     Sums<kQueries> sums) {
    const Index value_dim = op.value_dim();
    ReadAhead ahead(block.following, ceil_div(block.count, kRows) * kWidth);
    alignas(64) float weights[kAttentionBlock * kQueries];  // [position, query]
    for (Index t = 0; t < block.count; t += kRows) {
      score(op, queries, block, t, ahead, weights + t * kQueries);
    }
    soften(block, weights, sums);
    for (Index column = 0; column < value_dim; column += kRows) {
      const float* values = block.entries.numbers + op.value_offset + column;
      const auto value = [&](int row, Index t) { return values[t * op.pages.entry + row]; };
      multiply(weights, value, block.count, sums.values + column * kQueries);
    }
  }

  static void rescale(const float* added, const float* new_factors, const float* old_factors,
                      Index value_dim, float* values) {
    for (Index lane = 0; lane < kQueries; lane += kWideLanes) {
      const Wide new_factor = load<Wide>(new_factors + lane);
      const Wide old_factor = load<Wide>(old_factors + lane);
      for (Index i = lane; i < value_dim * kQueries; i += kQueries) {
        store(values + i,
              fma(load<Wide>(added + i), new_factor, load<Wide>(values + i) * old_factor));
      }
    }
  }

 private:
  // Keys, or columns of the values, in a register tile: enough sums to hide the latency of an fma.
  static constexpr int kRows = kVectors == 1 || kWideLanes > kWidth ? 8 : 4;
  static constexpr Index kTileFloats = kRows * kQueries;

  // out[row, query] is the sum of number(row, step) * lanes[step, query], for at least one step.
  template <typename Factor>
  [[gnu::always_inline]] static void multiply(const float* lanes, const Factor& number, Index steps,
                                              float* out) {
    Wide sums[kRows][kVectors] = {};
    Index step = 0;
    do {
#pragma GCC unroll 8
      for (int row = 0; row < kRows; ++row) {
        const Wide factor = broadcast(number(row, step));
        for (int j = 0; j < kVectors; ++j) {
          sums[row][j] = fma(load<Wide>(lanes + j * kWideLanes), factor, sums[row][j]);
        }
      }
      lanes += kQueries;
    } while (++step < steps);
#pragma GCC unroll 8
    for (int row = 0; row < kRows; ++row) {
      for (int j = 0; j < kVectors; ++j) {
        store(out + row * kQueries + j * kWideLanes, sums[row][j]);
      }
    }
  }

  // Positions [first, first + kRows). Those past the block's end repeat its last.
  static void score(const Attention& op, const float* queries, const Block<kQueries>& block,
                    Index first, ReadAhead& ahead, float* scores) {
    const Index terms = op.key_dim() / kWidth;
    const float* keys[kRows];
    for (int row = 0; row < kRows; ++row) {
      keys[row] = block.entries.numbers + std::min(first + row, block.count - 1) * op.pages.entry;
    }
    alignas(64) float partials[kWidth][kTileFloats];
    for (Index partial = 0; partial < kWidth; ++partial) {
      ahead.step();
      const auto key = [&](int row, Index term) { return keys[row][term * kWidth + partial]; };
      multiply(queries + partial * terms * kQueries, key, terms, partials[partial]);
    }
    const Wide scale = broadcast(op.scale);
    for (Index i = 0; i < kTileFloats; i += kWideLanes) {
      const auto two = [&](int p) {
        return load<Wide>(partials[p] + i) + load<Wide>(partials[p + 4] + i);
      };
      store(scores + i, ((two(0) + two(2)) + (two(1) + two(3))) * scale);
    }
  }

  // Turns scores into weights, which are zero where a query does not see a position.
  static void soften(const Block<kQueries>& block, float* weights, Sums<kQueries> sums) {
    const Index padded = round_up(block.count, kHeadPartials);
    for (Index query = 0; query < kQueries; ++query) {
      block.mask(query, padded, weights + query, kQueries);
    }
    subtract_best(block, padded, weights, sums.best);
    exponentiate(weights, padded * kQueries);
    for (Index lane = 0; lane < kQueries; lane += kWideLanes) {
      Wide partials[kHeadPartials];
      for (Index partial = 0; partial < kHeadPartials; ++partial) {
        Wide sum = {};
        for (Index t = partial; t < padded; t += kHeadPartials) {
          sum += load<Wide>(weights + t * kQueries + lane);
        }
        partials[partial] = sum;
      }
      store(sums.total + lane, join_vectors<kHeadPartials>(partials));
    }
  }

  static void subtract_best(const Block<kQueries>& block, Index count, float* scores, float* best) {
    Wide highest[kVectors];
    std::fill_n(highest, kVectors, broadcast(-INFINITY));
    for (Index t = 0; t < count; ++t) {
      for (int j = 0; j < kVectors; ++j) {
        const Wide score = load<Wide>(scores + t * kQueries + j * kWideLanes);
        highest[j] = score > highest[j] ? score : highest[j];
      }
    }
    for (int j = 0; j < kVectors; ++j) {
      store(best + j * kWideLanes, highest[j]);
      const Wide shift = load<WideInts>(block.seen + j * kWideLanes) > 0 ? highest[j] : Wide{};
      for (Index i = j * kWideLanes; i < count * kQueries; i += kQueries) {
        store(scores + i, load<Wide>(scores + i) - shift);
      }
    }
  }
};

}  // namespace colibri::cpu::COLIBRI_ISA
