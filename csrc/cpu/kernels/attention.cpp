// The key-value cache and causal attention over it.
#include "core/errors.h"
#include "cpu/kernels/kernels.h"

namespace colibri::cpu::COLIBRI_ISA {
namespace {

// Queries that one task takes through the cache, a block at a time, so that they share its reads.
constexpr Index kTaskQueries = 16;

struct Query {
  const float* q;
  float* out;     // the weighted values so far, not yet divided by `total`
  Index visible;  // positions that it attends to
  float best;     // the highest score so far
  float total;    // the sum so far of exp(score - best)
};

// Two queries are computed together, to halve the loads. An odd one out is its own partner.
struct Pair {
  Query* queries[2];
  const float* entries;  // the block's first cache entry
  Index count;           // positions of the block that either query sees
  alignas(32) float weights[2][kAttentionBlock];
  float old_factor[2];  // what merging multiplies the earlier blocks' sums by
  float new_factor[2];  // and this block's
};

void score(const Attention& op, Pair& pair) {
  constexpr int kKeys = kWidth / 2;
  const Index key_dim = op.key_dim();
  for (Index t = 0; t < pair.count; t += kKeys) {
    const float* keys[kKeys];
    for (int j = 0; j < kKeys; ++j) {
      keys[j] = pair.entries + std::min(t + j, pair.count - 1) * op.cache.cols;
    }
    Floats sums[kWidth] = {};
    for (Index i = 0; i < key_dim; i += kWidth) {
      const Floats first = load(pair.queries[0]->q + i);
      const Floats second = load(pair.queries[1]->q + i);
      for (int j = 0; j < kKeys; ++j) {
        const Floats key = load(keys[j] + i);
        sums[j] = fma(first, key, sums[j]);
        sums[kKeys + j] = fma(second, key, sums[kKeys + j]);
      }
    }
    transpose(sums);
    const Floats scores = join_vectors<kWidth>(sums) * op.scale;
    store(pair.weights[0] + t, __builtin_shufflevector(scores, scores, 0, 1, 2, 3));
    store(pair.weights[1] + t, __builtin_shufflevector(scores, scores, 4, 5, 6, 7));
  }
}

// Turns the first `seen` scores of one query into weights, and merges their sum into its total.
[[gnu::flatten]] void soften(Pair& pair, int side, Index seen) {
  float* weights = pair.weights[side];
  const Index padded = round_up(pair.count, kHeadPartials);
  std::fill(weights + seen, weights + padded, -INFINITY);
  Floats highest = splat(-INFINITY);
  for (Index t = 0; t < padded; t += kWidth) {
    const Floats scores = load(weights + t);
    highest = scores > highest ? scores : highest;
  }
  float block_best = highest[0];
  for (int lane = 1; lane < kWidth; ++lane) {
    block_best = highest[lane] > block_best ? highest[lane] : block_best;
  }
  for (Index t = 0; t < padded; ++t) {
    weights[t] = cb_exp(weights[t] - block_best);
  }
  constexpr int kVectors = kHeadPartials / kWidth;
  Floats partials[kVectors] = {};
  for (Index t = 0; t < padded; t += kHeadPartials) {
    for (int j = 0; j < kVectors; ++j) {
      partials[j] += load(weights + t + j * kWidth);
    }
  }
  const float block_total = join_lanes(join_vectors<kVectors>(partials));

  Query& query = *pair.queries[side];
  const float best = std::max(query.best, block_best);
  pair.old_factor[side] = cb_exp(query.best - best);
  pair.new_factor[side] = cb_exp(block_best - best);
  query.total = fma(block_total, pair.new_factor[side], query.total * pair.old_factor[side]);
  query.best = best;
}

// Columns [column, column + 8 * kVectors) of the weighted values.
template <int kVectors>
void blend(const Attention& op, const Pair& pair, int sides, Index column) {
  Floats sums[2][kVectors] = {};
  const float* values = pair.entries + op.value_offset + column;
  for (Index t = 0; t < pair.count; ++t, values += op.cache.cols) {
    const Floats first = splat(pair.weights[0][t]);
    const Floats second = splat(pair.weights[1][t]);
    for (int j = 0; j < kVectors; ++j) {
      const Floats value = load(values + j * kWidth);
      sums[0][j] = fma(first, value, sums[0][j]);
      sums[1][j] = fma(second, value, sums[1][j]);
    }
  }
  for (int side = 0; side < 2; ++side) {
    for (int j = 0; j < kVectors && side < sides; ++j) {
      float* out = pair.queries[side]->out + column + j * kWidth;
      const Floats earlier = load(out) * pair.old_factor[side];
      store(out, fma(sums[side][j], splat(pair.new_factor[side]), earlier));
    }
  }
}

// `earlier` sees at least the block's first position, and no more positions than `later`.
void attend_block(const Attention& op, const float* cache, Index start, Query& earlier,
                  Query& later) {
  const auto seen = [&](const Query& query) {
    return std::min(query.visible - start, kAttentionBlock);
  };
  Pair pair;
  pair.queries[0] = &earlier;
  pair.queries[1] = &later;
  pair.entries = cache + start * op.cache.cols;
  pair.count = seen(later);
  const int sides = &earlier == &later ? 1 : 2;
  score(op, pair);
  for (int side = 0; side < sides; ++side) {
    soften(pair, side, seen(*pair.queries[side]));
  }
  const Index value_dim = op.value_dim();
  Index column = 0;
  for (; column + 4 * kWidth <= value_dim; column += 4 * kWidth) {
    blend<4>(op, pair, sides, column);
  }
  for (; column < value_dim; column += kWidth) {
    blend<1>(op, pair, sides, column);
  }
}

// The queries read one head's cache, and are in order of position.
void attend(const Attention& op, const float* cache, std::span<Query> queries) {
  const Index count = std::ssize(queries);
  const Index value_dim = op.value_dim();
  for (Query& query : queries) {
    std::fill_n(query.out, value_dim, 0.0f);
  }
  Index first = 0;
  for (Index start = 0; start < queries.back().visible; start += kAttentionBlock) {
    while (queries[first].visible <= start) {
      ++first;
    }
    for (Index i = first; i < count; i += 2) {
      attend_block(op, cache, start, queries[i], queries[std::min(i + 1, count - 1)]);
    }
  }
  for (const Query& query : queries) {
    const float total = query.total;
    for (Index i = 0; i < value_dim; ++i) {
      query.out[i] /= total;
    }
  }
}

Index checked_start(const char* operation, const Position& position, Index rows, Index capacity) {
  const Index start = first_position(position);
  require(start >= 0 && start + rows <= capacity, operation, "positions within a cache of ",
          capacity, ", got ", rows, " from ", start);
  return start;
}

}  // namespace

void run(const KvWrite& op, Workspace& workspace) {
  const Index capacity = op.cache.rows / op.kv_heads;
  const Index start = checked_start("kv_write", op.position, op.first.rows, capacity);
  const Index first_dim = op.first.cols / op.kv_heads;
  const Index second_dim = op.second.cols / op.kv_heads;
  workspace.for_rows(op.first.rows, op.first.cols + op.second.cols, [&](Index row, int) {
    for (Index head = 0; head < op.kv_heads; ++head) {
      float* entry = op.cache.row(head * capacity + start + row);
      std::copy_n(op.first.row(row) + head * first_dim, first_dim, entry);
      std::copy_n(op.second.row(row) + head * second_dim, second_dim, entry + first_dim);
    }
  });
}

void run(const KvClear& op, Workspace&) {
  const Index capacity = op.cache.rows / op.kv_heads;
  for (Index head = 0; head < op.kv_heads; ++head) {
    std::fill(op.cache.row(head * capacity + op.begin), op.cache.row(head * capacity + op.end),
              0.0f);
  }
}

void run(const Attention& op, Workspace& workspace) {
  const Index start = checked_start("attention", op.position, op.q.rows, op.capacity());
  const Index group = op.heads / op.kv_heads;
  const Index queries_per_cache = op.q.rows * group;
  const Index tasks_per_cache = ceil_div(queries_per_cache, kTaskQueries);
  workspace.pool.for_each(op.kv_heads * tasks_per_cache, [&](Index task, int) {
    const Index kv_head = task / tasks_per_cache;
    const Index first = task % tasks_per_cache * kTaskQueries;
    const Index count = std::min(kTaskQueries, queries_per_cache - first);
    Query queries[kTaskQueries];
    for (Index i = 0; i < count; ++i) {
      const Index row = (first + i) / group;
      const Index head = kv_head * group + (first + i) % group;
      queries[i] = {op.q.row(row) + head * op.key_dim(), op.out.row(row) + head * op.value_dim(),
                    start + row + 1, -INFINITY, 0.0f};
    }
    attend(op, op.cache.row(kv_head * op.capacity()), std::span(queries, count));
  });
}

}  // namespace colibri::cpu::COLIBRI_ISA
