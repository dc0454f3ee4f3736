// The launches of metal/kv_cache.metal, attention.metal and matrix_attention.metal.
#include <algorithm>

#include "core/errors.h"
#include "gpu/encoder.h"

namespace colibri::gpu {
namespace {

// With more rows than this, the rows alone give the GPU enough to do.
constexpr Index kMostSplitRows = 4;
constexpr Index kMostRecordBytes = 256 << 20;
// With fewer queries to one cache, most of a tile would be idle.
constexpr Index kLeastMatrixQueries = 16;

// The most positions that a row attends to.
Index longest(const Attention& op) {
  return op.selected ? std::min(op.selected->cols, op.capacity()) : op.capacity();
}

// The blocks that one threadgroup goes through. One block each, or all of them, merges them in the
// canonical order; anything between is for fast arithmetic alone.
Index blocks_per_group(const Attention& op, const Encoder& encoder) {
  const Index blocks = ceil_div(longest(op), kAttentionBlock);
  const Index record_bytes = 4 * op.q.rows * op.heads * (op.value_dim() + 2);
  const Index least = ceil_div(blocks * record_bytes, kMostRecordBytes);
  const bool splits = encoder.are_few(op.q.rows, kMostSplitRows) && !(encoder.exact() && least > 1);
  return splits ? std::min(least, blocks) : blocks;
}

}  // namespace

void encode(const KvWrite& op, Encoder& encoder) {
  const CbKvWriteArguments arguments{.kv_heads = narrow(op.kv_heads),
                                     .capacity = narrow(op.cache.rows / op.kv_heads),
                                     .first_dim = narrow(op.first.cols / op.kv_heads),
                                     .second_dim = narrow(op.second.cols / op.kv_heads),
                                     .first_stride = narrow(op.first.stride),
                                     .second_stride = narrow(op.second.stride),
                                     .first_row = narrow(op.position.first_row)};
  encoder.launch(
      "cb_kv_write", Grid::cells(op.first.rows, op.first.cols + op.second.cols), arguments,
      {binding(op.first), binding(op.second), binding(op.position.start), binding(op.cache)});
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
  require(rows_are_aligned(op.q) && rows_are_aligned(op.cache), "attention",
          "queries and a cache aligned to 16 bytes on a GPU");
  require(op.capacity() * op.cache.cols < Index{1} << 32, "attention",
          "fewer than 2^32 numbers in a head's cache on a GPU");
  const Index span = blocks_per_group(op, encoder) * kAttentionBlock;
  const Index splits = ceil_div(longest(op), span);
  const Index sharing = op.heads / op.kv_heads;
  // Rows that select their own positions cannot share a tile.
  const Index row_queries = op.selected ? round_up(sharing, cb_block_queries) : sharing;
  const CbAttentionArguments arguments{.rows = narrow(op.q.rows),
                                       .row_queries = narrow(row_queries),
                                       .heads = narrow(op.heads),
                                       .kv_heads = narrow(op.kv_heads),
                                       .key_dim = narrow(op.key_dim()),
                                       .value_dim = narrow(op.value_dim()),
                                       .value_offset = narrow(op.value_offset),
                                       .entry = narrow(op.cache.cols),
                                       .capacity = narrow(op.capacity()),
                                       .selected = narrow(op.selected ? op.selected->cols : 0),
                                       .first_row = narrow(op.position.first_row),
                                       .q_stride = narrow(op.q.stride),
                                       .out_stride = narrow(op.out.stride),
                                       .splits = narrow(splits),
                                       .span = narrow(span),
                                       .scale = op.scale};
  const Tensor records =
      encoder.scratch(Encoder::Role::kGeneral, op.q.rows * op.heads * splits, op.value_dim() + 2);
  const bool fills_a_tile = op.selected
                                ? sharing >= kLeastMatrixQueries
                                : !encoder.are_few(op.q.rows * sharing, kLeastMatrixQueries - 1);
  const bool on_units = !encoder.exact() && op.value_dim() <= cb_most_value_dim && fills_a_tile;
  const Index query_groups = on_units ? ceil_div(op.q.rows * row_queries, cb_block_queries)
                                      : op.q.rows * ceil_div(sharing, cb_attention_heads);
  encoder.launch(on_units ? "cb_matrix_attend" : "cb_attend",
                 {query_groups * op.kv_heads * splits, cb_row_threads}, arguments,
                 {binding(op.q), binding(op.cache), binding(op.position.start), binding(records),
                  binding(op.selected.value_or(op.q))});
  encoder.launch("cb_merge_attention", Grid::cells(op.out), arguments,
                 {binding(records), binding(op.position.start), binding(op.out)});
}

}  // namespace colibri::gpu
