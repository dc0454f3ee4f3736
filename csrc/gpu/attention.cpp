// The launches of metal/kv_cache.metal, attention.metal and matrix_attention.metal.
#include <algorithm>

#include "core/errors.h"
#include "gpu/encoder.h"

namespace colibri::gpu {
namespace {

// With more rows in a span than this, the rows alone give the GPU enough to do.
constexpr Index kMostSplitRows = 4;
constexpr Index kMostRecordBytes = 256 << 20;
// With fewer queries to one cache, most of a tile would be idle.
constexpr Index kLeastMatrixQueries = 16;

Index span_rows(const Attention& op) {
  return op.q.rows / op.spans.count();
}

// The most positions that a row attends to.
Index longest(const Attention& op) {
  return op.selected ? std::min(op.selected->cols, op.pages.capacity()) : op.pages.capacity();
}

// The blocks that one threadgroup goes through. One block each, or all of them, merges them in the
// canonical order; anything between is for fast arithmetic alone.
Index blocks_per_group(const Attention& op, const Encoder& encoder) {
  const Index blocks = ceil_div(longest(op), kAttentionBlock);
  const Index record_bytes = 4 * op.q.rows * op.heads * (op.value_dim() + 2);
  const Index least = ceil_div(blocks * record_bytes, kMostRecordBytes);
  const bool splits =
      encoder.are_few(span_rows(op), kMostSplitRows) && !(encoder.exact() && least > 1);
  return splits ? std::min(least, blocks) : blocks;
}

bool takes_matrix_units(const Attention& op, const Encoder& encoder) {
  const Index sharing = op.heads / op.pages.heads;
  const Index tile_queries = op.selected ? sharing : span_rows(op) * sharing;
  // Fast arithmetic has float32 pages only when their numbers are too large for halves.
  return op.pages.type == PageType::kHalf && op.value_dim() <= cb_most_value_dim &&
         !encoder.are_few(tile_queries, kLeastMatrixQueries - 1);
}

}  // namespace

void encode(const KvWrite& op, Encoder& encoder) {
  const CbKvWriteArguments arguments{.pages = pages_arguments(op.pages),
                                     .spans = spans_arguments(op.spans, op.first.rows),
                                     .kv_heads = narrow(op.pages.heads),
                                     .first_dim = narrow(op.first.cols / op.pages.heads),
                                     .second_dim = narrow(op.second.cols / op.pages.heads),
                                     .first_stride = narrow(op.first.stride),
                                     .second_stride = narrow(op.second.stride)};
  Launch& launch = encoder.launch(
      "cb_kv_write", Grid::cells(op.first.rows, op.first.cols + op.second.cols), arguments,
      {binding(op.first), binding(op.second), binding(op.spans.starts), binding(op.pages.table),
       binding(op.overflow)});
  launch.indirect = op.pages.storage;
  launch.writes_indirect = true;
}

void encode(const KvClear& op, Encoder& encoder) {
  if (op.begin == op.end) {
    return;
  }
  const CbKvClearArguments arguments{.capacity = narrow(op.cache.rows / op.kv_heads),
                                     .entry = narrow(op.cache.cols),
                                     .begin = narrow(op.begin),
                                     .end = narrow(op.end)};
  const uint elements = narrow((op.end - op.begin) * op.cache.cols);
  encoder.launch("cb_kv_clear", Grid::cells(op.kv_heads, elements), arguments, {binding(op.cache)});
}

void encode(const Attention& op, Encoder& encoder) {
  require(rows_are_aligned(op.q) && op.pages.offset % 16 == 0, "attention",
          "queries and a cache aligned to 16 bytes on a GPU");
  const Index part = blocks_per_group(op, encoder) * kAttentionBlock;
  const Index splits = ceil_div(longest(op), part);
  const Index sharing = op.heads / op.pages.heads;
  // Rows that select their own positions cannot share a tile, and nor can different spans.
  const Index row_queries = op.selected ? round_up(sharing, cb_block_queries) : sharing;
  const Index span_tiles = ceil_div(span_rows(op) * row_queries, cb_block_queries);
  const CbAttentionArguments arguments{.pages = pages_arguments(op.pages),
                                       .spans = spans_arguments(op.spans, op.q.rows),
                                       .row_queries = narrow(row_queries),
                                       .span_tiles = narrow(span_tiles),
                                       .heads = narrow(op.heads),
                                       .kv_heads = narrow(op.pages.heads),
                                       .key_dim = narrow(op.key_dim()),
                                       .value_dim = narrow(op.value_dim()),
                                       .value_offset = narrow(op.value_offset),
                                       .selected = narrow(op.selected ? op.selected->cols : 0),
                                       .q_stride = narrow(op.q.stride),
                                       .out_stride = narrow(op.out.stride),
                                       .splits = narrow(splits),
                                       .part = narrow(part),
                                       .scale = op.scale};
  const Tensor records =
      encoder.scratch(Encoder::Role::kGeneral, op.q.rows * op.heads * splits, op.value_dim() + 2);
  const bool on_units = takes_matrix_units(op, encoder);
  const Index query_groups =
      on_units ? op.spans.count() * span_tiles : op.q.rows * ceil_div(sharing, cb_attention_heads);
  Launch& launch =
      encoder.launch(on_units ? "cb_matrix_attend" : "cb_attend",
                     {query_groups * op.pages.heads * splits, cb_row_threads}, arguments,
                     {binding(op.q), binding(op.pages.table), binding(op.spans.starts),
                      binding(records), binding(op.selected.value_or(op.q))});
  launch.indirect = op.pages.storage;
  encoder.launch("cb_merge_attention", Grid::cells(op.out), arguments,
                 {binding(records), binding(op.spans.starts), binding(op.out)});
}

}  // namespace colibri::gpu
