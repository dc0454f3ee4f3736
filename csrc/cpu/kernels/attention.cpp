// How causal attention is shared out among threads.
#include "core/errors.h"
#include "cpu/kernels/attention/direct.h"
#include "cpu/kernels/attention/tiled.h"

namespace colibri::cpu::COLIBRI_ISA {
namespace {

// With fewer tiles a thread than this, the context is split among the threads too.
constexpr Index kTilesPerThread = 4;
// Room for the sums of blocks that wait to be merged, so that it does not grow with the context.
constexpr Index kWaitingFloats = 1 << 20;
// Tiles that share one widened block. More would push it out of a core's own cache.
constexpr Index kMostBandTiles = 4;
// With more queries on a head of the cache than this, it pays to widen each block first.
constexpr Index kMostDirectQueries = 8;

// Queries that read the same head of the cache, in order of position.
template <typename Kernel>
class Tile {
 public:
  static constexpr Index kQueries = Kernel::kQueries;
  using Number = typename Kernel::Number;

  static Index per_cache(const Attention& op, const Span& span) {
    return ceil_div(span.rows * (op.heads / op.pages.heads), kQueries);
  }
  static Index sums_size(const Attention& op) { return Sums<kQueries>::size(op.value_dim()); }
  static Index size(const Attention& op) { return sums_size(op) + op.key_dim() * kQueries; }

  // `memory` has size(op) floats, and holds all that changes.
  Tile(const Attention& op, const Span& span, Index number, float* memory)
      : op_(op),
        span_(span),
        group_(op.heads / op.pages.heads),
        kv_head_(number / per_cache(op, span)),
        first_(number % per_cache(op, span) * kQueries),
        count_(std::min(kQueries, span.rows * group_ - first_)),
        merged_(memory),
        queries_(memory + sums_size(op)) {}

  Index first_block() const { return op_.first_seen(visible(0) - 1) / kAttentionBlock; }
  Index end_block() const { return ceil_div(visible(count_ - 1), kAttentionBlock); }
  bool meets(Index block) const { return block >= first_block() && block < end_block(); }

  void begin() const {
    for (Index query = 0; query < kQueries; ++query) {
      const float* q = op_.q.row(span_.first_row + row(query)) + head(query) * op_.key_dim();
      Kernel::arrange(q, query, op_.key_dim(), queries_);
    }
    std::fill_n(merged_.best, kQueries, -INFINITY);
    std::fill_n(merged_.total, kQueries, 0.0f);
    std::fill_n(merged_.values, kQueries * op_.value_dim(), 0.0f);
  }

  // What this tile sees of a block, and so all that an earlier tile does. Numbers or scales may be
  // widened into `memory`.
  Entries<Number> entries(Index number, float* memory) const {
    const Index count = seen(count_ - 1, number);
    if constexpr (std::is_same_v<Number, float>) {
      return {span_.floats(kv_head_, number, count, memory)};
    } else if constexpr (std::is_same_v<Number, Half>) {
      return {span_.entry<Half>(kv_head_, number * kAttentionBlock)};
    } else {
      return {span_.entry<Number>(kv_head_, number * kAttentionBlock),
              span_.float_scales(kv_head_, number, count, memory)};
    }
  }

  void attend(Index number, Entries<Number> entries, bool read_ahead, float* sums) const {
    Block<kQueries, Number> block;
    block.entries = entries;
    block.count = seen(count_ - 1, number);
    if (const Index following = seen(count_ - 1, number + 1); read_ahead && following > 0) {
      block.following = ConstBytes(span_.entry(kv_head_, (number + 1) * kAttentionBlock),
                                   following * op_.pages.position_bytes());
    }
    block.bias_extent = op_.bias_extent();
    for (Index query = 0; query < kQueries; ++query) {
      const Index position = visible(query) - 1;
      const Index first = number * kAttentionBlock;
      const Index skipped = std::max<Index>(op_.first_seen(position) - first, 0);
      const Index end = seen(query, number);
      block.skipped[query] = static_cast<std::int32_t>(skipped < end ? skipped : 0);
      block.seen[query] = static_cast<std::int32_t>(skipped < end ? end : 0);
      block.distance[query] = position - first;
      if (op_.distance_bias) {
        block.biases[query] =
            op_.distance_bias->row(span_.first_row + row(query)) + head(query) * block.bias_extent;
      }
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
    // One whose window starts after the block has no score yet to scale by.
    const Index end = (number + 1) * kAttentionBlock;
    for (Index query = kQueries - 1; op_.first_seen(visible(query) - 1) >= end; --query) {
      old_factors[query] = new_factors[query] = 0.0f;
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
      float* out = op_.out.row(span_.first_row + row(query)) + head(query) * value_dim;
      float total = merged_.total[query];
      if (op_.sinks) {
        total += cb_exp(op_.sinks->row(0)[head(query)] - merged_.best[query]);
      }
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
  Index visible(Index query) const { return span_.start + row(query) + 1; }
  Index seen(Index query, Index block) const {
    return std::clamp<Index>(visible(query) - block * kAttentionBlock, 0, kAttentionBlock);
  }

  const Attention& op_;
  const Span& span_;
  Index group_;
  Index kv_head_;
  Index first_;
  Index count_;
  Sums<kQueries> merged_;
  float* queries_;
};

// Runs of tiles on one head of the cache. A band goes through a block together, so that the block
// is fetched and widened once for all its tiles.
class Bands {
 public:
  // `shares` is the number of tasks that each band will be cut into.
  Bands(const Pages& pages, Index per_cache, Index shares, Index threads)
      : heads_(pages.heads), per_cache_(per_cache) {
    const Index affordable = heads_ * per_cache * shares / (kTilesPerThread * threads);
    width_ = std::clamp<Index>(affordable, 1, kMostBandTiles);
    bands_per_cache_ = ceil_div(per_cache, width_);
  }

  Index count() const { return heads_ * bands_per_cache_; }
  Index first_tile(Index band) const {
    return band / bands_per_cache_ * per_cache_ + band % bands_per_cache_ * width_;
  }
  Index end_tile(Index band) const { return first_tile(band + 1); }
  Index width() const { return width_; }

 private:
  Index heads_;
  Index per_cache_;
  Index width_;
  Index bands_per_cache_;
};

// A task takes one band through the whole context.
template <typename Tile>
void attend_whole(const Attention& op, const Span& span, Workspace& workspace) {
  const Bands bands(op.pages, Tile::per_cache(op, span), 1, workspace.pool.size());
  const Index size = span.widened_size() + Tile::sums_size(op) + bands.width() * Tile::size(op);
  workspace.pool.for_each(bands.count(), [&](Index band, int thread) {
    float* widened = workspace.per_thread[thread].get<float>(size);
    float* sums = widened + span.widened_size();
    const Index first = bands.first_tile(band);
    const Index count = bands.end_tile(band) - first;
    std::optional<Tile> tiles[kMostBandTiles];
    for (Index i = 0; i < count; ++i) {
      tiles[i].emplace(op, span, first + i, sums + Tile::sums_size(op) + i * Tile::size(op));
      tiles[i]->begin();
    }
    const Tile& last = *tiles[count - 1];
    for (Index block = tiles[0]->first_block(); block < last.end_block(); ++block) {
      const auto entries = last.entries(block, widened);
      for (Index i = 0; i < count; ++i) {
        if (tiles[i]->meets(block)) {
          tiles[i]->attend(block, entries, i == count - 1, sums);
          tiles[i]->merge(block, sums);
        }
      }
    }
    for (Index i = 0; i < count; ++i) {
      tiles[i]->finish();
    }
  });
}

// A task takes one band through one block. The blocks are merged after each wave of them.
template <typename Tile>
void attend_split(const Attention& op, const Span& span, Workspace& workspace) {
  const Index tiles = op.pages.heads * Tile::per_cache(op, span);
  const Index blocks = ceil_div(span.start + span.rows, kAttentionBlock);
  const Index skipped = op.first_seen(span.start) / kAttentionBlock;
  const Index sums_size = Tile::sums_size(op);
  const Index wave = std::clamp<Index>(kWaitingFloats / (tiles * sums_size), 1, blocks - skipped);
  const Index stride = wave * sums_size + Tile::size(op);
  float* memory = workspace.prepared_inputs.get<float>(tiles * stride);
  const auto sums = [&](Index tile, Index slot) {
    return memory + tile * stride + slot * sums_size;
  };
  const auto tile_at = [&](Index number) { return Tile(op, span, number, sums(number, wave)); };

  workspace.pool.for_each(tiles, [&](Index number, int) { tile_at(number).begin(); });
  for (Index first = skipped; first < blocks; first += wave) {
    const Index slots = std::min(wave, blocks - first);
    const Bands bands(op.pages, Tile::per_cache(op, span), slots, workspace.pool.size());
    workspace.pool.for_each(bands.count() * slots, [&](Index task, int thread) {
      const Index slot = task % slots;
      const Index block = first + slot;
      const Index last = bands.end_tile(task / slots) - 1;
      float* widened = workspace.per_thread[thread].get<float>(span.widened_size());
      const auto entries = tile_at(last).entries(block, widened);
      for (Index number = bands.first_tile(task / slots); number <= last; ++number) {
        if (const Tile tile = tile_at(number); tile.meets(block)) {
          tile.attend(block, entries, number == last, sums(number, slot));
        }
      }
    });
    workspace.pool.for_each(tiles, [&](Index number, int) {
      const Tile tile = tile_at(number);
      for (Index block = first; block < first + slots; ++block) {
        if (tile.meets(block)) {
          tile.merge(block, sums(number, block - first));
        }
      }
      if (first + slots == blocks) {
        tile.finish();
      }
    });
  }
}

template <typename Kernel>
void attend(const Attention& op, const Span& span, Workspace& workspace) {
  const Index per_cache = Tile<Kernel>::per_cache(op, span);
  // Tiles that fit in one band are better kept together, since then the cache is read only once.
  const Index tasks = op.pages.heads * (per_cache <= kMostBandTiles ? 1 : per_cache);
  const Index threads = workspace.pool.size();
  ++workspace.kernel_uses[Kernel::kName];
  if (threads > 1 && tasks < kTilesPerThread * threads && span.start >= kAttentionBlock) {
    ++workspace.kernel_uses["split_attention"];
    attend_split<Tile<Kernel>>(op, span, workspace);
  } else {
    attend_whole<Tile<Kernel>>(op, span, workspace);
  }
}

template <Index kQueries>
void attend_directly(const Attention& op, const Span& span, Workspace& workspace) {
  switch (op.pages.type) {
    case PageType::kFloat32:
      return attend<DirectAttention<float, kQueries>>(op, span, workspace);
    case PageType::kHalf:
      return attend<DirectAttention<Half, kQueries>>(op, span, workspace);
    case PageType::kInt8:
      return attend<DirectAttention<std::int8_t, kQueries>>(op, span, workspace);
  }
}

void attend_densely(const Attention& op, const Span& span, Workspace& workspace) {
  const Index queries_per_cache = span.rows * (op.heads / op.pages.heads);
  if (queries_per_cache > 2 * TiledAttention<1>::kQueries) {
    attend<TiledAttention<3>>(op, span, workspace);
  } else if (queries_per_cache > kMostDirectQueries) {
    attend<TiledAttention<1>>(op, span, workspace);
  } else if (queries_per_cache > 2) {
    attend_directly<4>(op, span, workspace);
  } else {
    attend_directly<2>(op, span, workspace);
  }
}

// A row's selected entries are gathered, and then taken for a whole context.
void attend_selected(const Attention& op, const Span& span, Workspace& workspace) {
  const Index top_k = op.selected->cols;
  Span seeing_few = span;
  seeing_few.rows = std::clamp<Index>(top_k - span.start, 0, span.rows);
  if (seeing_few.rows > 0) {
    attend_densely(op, seeing_few, workspace);
  }
  if (seeing_few.rows == span.rows) {
    return;
  }
  const Index pages = ceil_div(top_k, kAttentionBlock);
  const Index page_bytes = kAttentionBlock * op.pages.position_bytes();
  auto* entries = workspace.selected_entries.get<std::uint8_t>(pages * page_bytes);
  std::vector<ulong> table;
  for (Index page = 0; page < pages; ++page) {
    table.push_back(reinterpret_cast<ulong>(entries + page * page_bytes));
  }
  for (Index row = seeing_few.rows; row < span.rows; ++row) {
    const Span gathered{span.first_row + row, 1, top_k - 1, op.pages, table.data(), 0};
    workspace.for_rows(top_k, op.pages.entry, [&](Index place, int) {
      const Index position = op.selected->row<std::int32_t>(gathered.first_row)[place];
      require(position >= 0 && position <= span.start + row, "attention",
              "selected positions up to ", span.start + row, ", got ", position);
      std::copy_n(span.entry(0, position), op.pages.entry_bytes(), gathered.entry(0, place));
      std::copy_n(span.scales(0, position), op.pages.groups(), gathered.scales(0, place));
    });
    attend_densely(op, gathered, workspace);
    ++workspace.kernel_uses["sparse_attention"];
  }
}

}  // namespace

void run(const Attention& op, Workspace& workspace) {
  for (Index number = 0; number < op.spans.count(); ++number) {
    const Span span = Span::checked("attention", op.spans, op.pages, op.q.rows, number,
                                    op.window > 0 ? op.window - 1 : op.pages.capacity());
    if (op.selected) {
      attend_selected(op, span, workspace);
    } else {
      attend_densely(op, span, workspace);
    }
  }
}

}  // namespace colibri::cpu::COLIBRI_ISA
