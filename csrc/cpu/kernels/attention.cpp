// The key-value cache, and how causal attention over it is shared out among threads.
#include "core/errors.h"
#include "cpu/kernels/attention/pair.h"
#include "cpu/kernels/attention/tiled.h"

namespace colibri::cpu::COLIBRI_ISA {
namespace {

// With fewer tiles a thread than this, the context is split among the threads too.
constexpr Index kTilesPerThread = 4;
// Room for the sums of blocks that wait to be merged, so that it does not grow with the context.
constexpr Index kWaitingFloats = 1 << 20;

// Queries that read the same head of the cache, in order of position.
template <typename Kernel>
class Tile {
 public:
  static constexpr Index kQueries = Kernel::kQueries;

  static Index per_cache(const Attention& op) {
    return ceil_div(op.q.rows * (op.heads / op.kv_heads), kQueries);
  }
  static Index sums_size(const Attention& op) { return Sums<kQueries>::size(op.value_dim()); }
  static Index size(const Attention& op) { return sums_size(op) + op.key_dim() * kQueries; }

  // `memory` has size(op) floats, and holds all that changes.
  Tile(const Attention& op, Index start, Index number, float* memory)
      : op_(op),
        start_(start),
        group_(op.heads / op.kv_heads),
        kv_head_(number / per_cache(op)),
        first_(number % per_cache(op) * kQueries),
        count_(std::min(kQueries, op.q.rows * group_ - first_)),
        merged_(memory),
        queries_(memory + sums_size(op)) {}

  Index blocks() const { return ceil_div(visible(count_ - 1), kAttentionBlock); }

  void begin() const {
    for (Index query = 0; query < kQueries; ++query) {
      const float* q = op_.q.row(row(query)) + head(query) * op_.key_dim();
      Kernel::arrange(q, query, op_.key_dim(), queries_);
    }
    std::fill_n(merged_.best, kQueries, -INFINITY);
    std::fill_n(merged_.total, kQueries, 0.0f);
    std::fill_n(merged_.values, kQueries * op_.value_dim(), 0.0f);
  }

  void attend(Index number, float* sums) const {
    Block<kQueries> block;
    block.entries = op_.cache.row(kv_head_ * op_.capacity() + number * kAttentionBlock);
    block.count = seen(count_ - 1, number);
    block.following = seen(count_ - 1, number + 1);
    for (Index query = 0; query < kQueries; ++query) {
      block.seen[query] = static_cast<std::int32_t>(seen(query, number));
    }
    Kernel::attend(op_, queries_, block, Sums<kQueries>(sums));
  }

  // Blocks must be merged in order.
  [[gnu::flatten]] void merge(Index number, float* sums) const {
    const Sums<kQueries> block(sums);
    float old_factors[kQueries];
    float new_factors[kQueries];
    for (Index query = 0; query < kQueries; ++query) {
      const float best = std::max(merged_.best[query], block.best[query]);
      old_factors[query] = cb_exp(merged_.best[query] - best);
      new_factors[query] = cb_exp(block.best[query] - best);
      merged_.best[query] = best;
    }
    // A query that lies before the block adds -0, which alone leaves the sign of a zero as it is.
    for (Index query = 0; seen(query, number) == 0; ++query) {
      new_factors[query] = -0.0f;
    }
    for (Index query = 0; query < kQueries; ++query) {
      const float earlier = merged_.total[query] * old_factors[query];
      merged_.total[query] = fma(block.total[query], new_factors[query], earlier);
    }
    Kernel::rescale(block.values, new_factors, old_factors, op_.value_dim(), merged_.values);
  }

  void finish() const {
    const Index value_dim = op_.value_dim();
    for (Index query = 0; query < count_; ++query) {
      float* out = op_.out.row(row(query)) + head(query) * value_dim;
      const float total = merged_.total[query];
      for (Index column = 0; column < value_dim; ++column) {
        out[column] = merged_.values[Kernel::value_at(query, column, value_dim)] / total;
      }
    }
  }

 private:
  // Queries past the tile's end repeat its last; their results are dropped.
  Index in_cache(Index query) const { return first_ + std::min(query, count_ - 1); }
  Index row(Index query) const { return in_cache(query) / group_; }
  Index head(Index query) const { return kv_head_ * group_ + in_cache(query) % group_; }
  Index visible(Index query) const { return start_ + row(query) + 1; }
  Index seen(Index query, Index block) const {
    return std::clamp<Index>(visible(query) - block * kAttentionBlock, 0, kAttentionBlock);
  }

  const Attention& op_;
  Index start_;
  Index group_;
  Index kv_head_;
  Index first_;
  Index count_;
  Sums<kQueries> merged_;
  float* queries_;
};

// A task takes one tile through the whole context.
template <typename Tile>
void attend_whole(const Attention& op, Index start, Index tiles, Workspace& workspace) {
  workspace.pool.for_each(tiles, [&](Index number, int thread) {
    float* sums = workspace.per_thread[thread].get<float>(Tile::sums_size(op) + Tile::size(op));
    const Tile tile(op, start, number, sums + Tile::sums_size(op));
    tile.begin();
    for (Index block = 0; block < tile.blocks(); ++block) {
      tile.attend(block, sums);
      tile.merge(block, sums);
    }
    tile.finish();
  });
}

// A task takes one tile through one block. The blocks are merged after each wave of them.
template <typename Tile>
void attend_split(const Attention& op, Index start, Index tiles, Workspace& workspace) {
  const Index blocks = ceil_div(start + op.q.rows, kAttentionBlock);
  const Index sums_size = Tile::sums_size(op);
  const Index wave = std::clamp<Index>(kWaitingFloats / (tiles * sums_size), 1, blocks);
  const Index stride = wave * sums_size + Tile::size(op);
  float* memory = workspace.prepared_inputs.get<float>(tiles * stride);
  const auto sums = [&](Index tile, Index slot) {
    return memory + tile * stride + slot * sums_size;
  };
  const auto tile_at = [&](Index number) { return Tile(op, start, number, sums(number, wave)); };

  workspace.pool.for_each(tiles, [&](Index number, int) { tile_at(number).begin(); });
  for (Index first = 0; first < blocks; first += wave) {
    const Index slots = std::min(wave, blocks - first);
    workspace.pool.for_each(tiles * slots, [&](Index task, int) {
      const Tile tile = tile_at(task / slots);
      if (const Index slot = task % slots; first + slot < tile.blocks()) {
        tile.attend(first + slot, sums(task / slots, slot));
      }
    });
    workspace.pool.for_each(tiles, [&](Index number, int) {
      const Tile tile = tile_at(number);
      for (Index block = first; block < std::min(first + slots, tile.blocks()); ++block) {
        tile.merge(block, sums(number, block - first));
      }
      if (first + slots == blocks) {
        tile.finish();
      }
    });
  }
}

template <typename Kernel>
void attend(const Attention& op, Index start, Workspace& workspace) {
  const Index tiles = op.kv_heads * Tile<Kernel>::per_cache(op);
  const Index threads = workspace.pool.size();
  ++workspace.kernel_uses[Kernel::kName];
  if (threads > 1 && tiles < kTilesPerThread * threads && start >= kAttentionBlock) {
    ++workspace.kernel_uses["split_attention"];
    attend_split<Tile<Kernel>>(op, start, tiles, workspace);
  } else {
    attend_whole<Tile<Kernel>>(op, start, tiles, workspace);
  }
}

void attend_densely(const Attention& op, Index start, Workspace& workspace) {
  const Index queries_per_cache = op.q.rows * (op.heads / op.kv_heads);
  if (queries_per_cache <= PairAttention::kQueries) {
    attend<PairAttention>(op, start, workspace);
  } else if (queries_per_cache <= 2 * TiledAttention<1>::kQueries) {
    attend<TiledAttention<1>>(op, start, workspace);
  } else {
    attend<TiledAttention<3>>(op, start, workspace);
  }
}

// A row's selected entries are gathered, and then taken for a whole context.
void attend_selected(const Attention& op, Index start, Workspace& workspace) {
  const Index top_k = op.selected->cols;
  const Index entry = op.cache.cols;
  const Index seeing_few = std::clamp<Index>(top_k - start, 0, op.q.rows);
  Attention part = op;
  if (seeing_few > 0) {
    part.q = op.q.row_range(0, seeing_few);
    part.out = op.out.row_range(0, seeing_few);
    attend_densely(part, start, workspace);
  }
  for (Index row = seeing_few; row < op.q.rows; ++row) {
    part.q = op.q.row_range(row, 1);
    part.out = op.out.row_range(row, 1);
    part.cache = {workspace.selected_entries.buffer(4 * top_k * entry), 0, top_k, entry, entry};
    workspace.for_rows(top_k, entry, [&](Index place, int) {
      const Index position = op.selected->row<std::int32_t>(row)[place];
      require(position >= 0 && position <= start + row, "attention", "selected positions up to ",
              start + row, ", got ", position);
      std::copy_n(op.cache.row(position), entry, part.cache.row(place));
    });
    attend_densely(part, top_k - 1, workspace);
    ++workspace.kernel_uses["sparse_attention"];
  }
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
  if (op.selected) {
    attend_selected(op, start, workspace);
  } else {
    attend_densely(op, start, workspace);
  }
}

}  // namespace colibri::cpu::COLIBRI_ISA
