// The launches of metal/kv_cache.metal and of the attention kernels.
#include <algorithm>

#include "core/errors.h"
#include "gpu/encoder.h"

namespace colibri::gpu {
namespace {

// With more rows in a span than this, the rows alone give the canonical kernel enough to do.
constexpr Index kMostSplitRows = 4;
constexpr Index kMostRecordBytes = 256 << 20;
// With more queries to one cache, it pays to share its bytes through threadgroup memory.
constexpr Index kMostStripQueries = 2 * cb_strip_queries;
// What a core runs at once of the two fast kernels: simdgroups of one, and threadgroups of the
// other.
constexpr Index kCoreStrips = 12;
constexpr Index kCoreBlocks = 2;
constexpr Index kMostParts = 256;  // which one threadgroup merges

Index span_rows(const Attention& op) {
  return op.q.rows / op.spans.count();
}

// The most positions that a span's parts cover. With a window they start at a block's beginning.
Index longest(const Attention& op) {
  if (op.window > 0) {
    return std::min(op.window + span_rows(op) + kAttentionBlock - 2, op.pages.capacity());
  }
  return op.selected ? std::min(op.selected->cols, op.pages.capacity()) : op.pages.capacity();
}

// Cuts the context until the GPU has `wanted` items to work on, of which the queries make `items`.
Index splits_for(const Attention& op, Index items, Index wanted, Index least_part) {
  return std::clamp<Index>(wanted / items, 1,
                           std::min(kMostParts, ceil_div(longest(op), least_part)));
}

CbAttentionArguments attention_arguments(const Attention& op, Index tile_queries) {
  const Index sharing = op.heads / op.pages.heads;
  // Rows that select their own positions cannot share a tile, and nor can different spans.
  const Index row_queries = op.selected ? round_up(sharing, tile_queries) : sharing;
  return {.pages = pages_arguments(op.pages),
          .spans = spans_arguments(op.spans, op.q.rows),
          .span_count = narrow(op.spans.count()),
          .row_queries = narrow(row_queries),
          .span_tiles = narrow(ceil_div(span_rows(op) * row_queries, tile_queries)),
          .heads = narrow(op.heads),
          .kv_heads = narrow(op.pages.heads),
          .key_dim = narrow(op.key_dim()),
          .value_dim = narrow(op.value_dim()),
          .value_offset = narrow(op.value_offset),
          .selected = narrow(op.selected ? op.selected->cols : 0),
          .q_stride = narrow(op.q.stride),
          .out_stride = narrow(op.out.stride),
          .splits = 1,
          .least_part = kAttentionBlock,
          .form = cb_no_halves,
          .window = narrow(op.window),
          .has_sinks = op.sinks.has_value(),
          .bias_extent = narrow(op.bias_extent()),
          .bias_stride = narrow(op.distance_bias ? op.distance_bias->stride : 0),
          .scale = op.scale};
}

// The queries stand in for what a launch does not read.
Binding optional_binding(const Attention& op, const std::optional<Tensor>& tensor) {
  return binding(tensor.value_or(op.q));
}

Tensor take_records(const Attention& op, Index splits, Encoder& encoder) {
  return encoder.scratch(Encoder::Role::kGeneral, op.q.rows * op.heads * splits,
                         op.value_dim() + cb_record_tail);
}

void attend(const char* kernel, Grid grid, const Attention& op,
            const CbAttentionArguments& arguments, const Tensor& results, Encoder& encoder) {
  Launch& launch =
      encoder.launch(kernel, grid, arguments,
                     {binding(op.q), binding(op.pages.table), binding(op.spans.starts),
                      binding(results), optional_binding(op, op.selected),
                      optional_binding(op, op.distance_bias), optional_binding(op, op.sinks)});
  launch.indirect = op.pages.storage;
  const double entry_work = kByteWork * op.spans.count() * op.pages.heads * op.pages.entry_bytes();
  launch.work = longest(op) * (op.q.rows * (op.q.cols + op.out.cols) + entry_work);
  launch.may_do_far_less = op.spans.count() > 1 || may_see_few(op.pages, span_rows(op));
}

// A part for each block, or one for all of them, merges the blocks in the canonical order.
void attend_canonically(const Attention& op, Encoder& encoder) {
  const Index blocks = ceil_div(longest(op), kAttentionBlock);
  const Index record_bytes = 4 * op.q.rows * op.heads * (op.value_dim() + cb_record_tail);
  const bool splits = span_rows(op) <= kMostSplitRows && blocks * record_bytes <= kMostRecordBytes;
  CbAttentionArguments arguments = attention_arguments(op, 1);
  arguments.splits = narrow(splits ? blocks : 1);
  const Tensor records = take_records(op, arguments.splits, encoder);
  const Index fours = ceil_div(op.heads / op.pages.heads, cb_attention_heads);
  attend("cb_attend", {op.q.rows * fours * op.pages.heads * arguments.splits, cb_row_threads}, op,
         arguments, records, encoder);
  encoder.launch("cb_merge_attention", Grid::cells(op.out), arguments,
                 {binding(records), binding(op.spans.starts), binding(op.out),
                  optional_binding(op, op.sinks)});
}

void merge_parts(const Attention& op, CbAttentionArguments arguments, const Tensor& records,
                 Encoder& encoder) {
  const HalfInput wanted = encoder.wanted_halves(op.out);
  arguments.form = wanted.form;
  encoder.launch("cb_merge_parts",
                 {op.out.rows * ceil_div(op.out.cols, cb_step_cols), cb_row_threads}, arguments,
                 {binding(records), binding(op.spans.starts), binding(op.out),
                  binding(wanted.halves), binding(wanted.scales), optional_binding(op, op.sinks)});
}

bool suits_strips(const Attention& op) {
  return !op.selected && !op.distance_bias &&
         std::max(op.key_dim(), op.value_dim()) <= cb_most_strip_dim &&
         span_rows(op) * op.heads / op.pages.heads <= kMostStripQueries;
}

void attend_in_strips(const Attention& op, Encoder& encoder) {
  CbAttentionArguments arguments = attention_arguments(op, cb_strip_queries);
  const Index items = op.spans.count() * arguments.span_tiles * op.pages.heads;
  arguments.least_part = cb_strip_positions;
  arguments.splits =
      narrow(splits_for(op, items, kCoreStrips * encoder.cores(), cb_strip_positions));
  const Tensor records = take_records(op, arguments.splits, encoder);
  const Index groups = ceil_div(items * arguments.splits, cb_product_simdgroups);
  attend("cb_strip_attend", {groups, cb_product_simdgroups * cb_lanes}, op, arguments, records,
         encoder);
  merge_parts(op, arguments, records, encoder);
}

void attend_in_blocks(const Attention& op, Encoder& encoder) {
  CbAttentionArguments arguments = attention_arguments(op, cb_block_queries);
  const Index items = op.spans.count() * arguments.span_tiles * op.pages.heads *
                      ceil_div(op.value_dim(), cb_most_value_dim);
  if (!encoder.steady()) {
    arguments.splits =
        narrow(splits_for(op, items, kCoreBlocks * encoder.cores(), kAttentionBlock));
  }
  const bool whole = arguments.splits == 1;
  const Tensor results = whole ? op.out : take_records(op, arguments.splits, encoder);
  attend("cb_matrix_attend", {items * arguments.splits, cb_row_threads}, op, arguments, results,
         encoder);
  if (!whole) {
    merge_parts(op, arguments, results, encoder);
  }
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
      "cb_kv_write",
      Grid::cells(op.first.rows, op.pages.heads * round_up(op.pages.entry, cb_lanes)), arguments,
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
  require(rows_are_aligned(op.q) && rows_are_aligned(op.out) && op.pages.offset % 16 == 0,
          "attention", "queries, results and a cache aligned to 16 bytes on a GPU");
  // Fast arithmetic has float32 pages only when their numbers are too large for halves.
  const bool is_narrow = op.pages.type != PageType::kFloat32;
  if (is_narrow && !encoder.steady() && suits_strips(op)) {
    attend_in_strips(op, encoder);
  } else if (is_narrow && encoder.has("cb_matrix_attend")) {
    attend_in_blocks(op, encoder);
  } else {
    attend_canonically(op, encoder);
  }
}

}  // namespace colibri::gpu
