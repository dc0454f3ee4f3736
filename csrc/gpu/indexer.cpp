// The launches of metal/indexer.metal.
#include <algorithm>

#include "core/errors.h"
#include "gpu/encoder.h"

namespace colibri::gpu {
namespace {

constexpr Index kMostScoreBytes = 128 << 20;
constexpr Index kChoosingPasses = 16;      // over a row's scores
constexpr Index kMostPositions = 1 << 24;  // which a float counts exactly

}  // namespace

void encode(const IndexSelect& op, Encoder& encoder) {
  const Index capacity = op.keys.capacity();
  require(op.keys.entry <= cb_index_max_dim && op.keys.offset % 16 == 0, "index_select",
          "aligned keys of at most ", cb_index_max_dim, " on a GPU, got ", op.keys.entry);
  require(capacity <= kMostPositions, "index_select", "at most 2^24 positions on a GPU");
  const Index step = std::min(op.q.rows, kMostScoreBytes / (4 * capacity));
  const Tensor scores = encoder.scratch(Encoder::Role::kGeneral, step, capacity);
  for (Index first = 0; first < op.q.rows; first += step) {
    const Index rows = std::min(step, op.q.rows - first);
    const CbIndexArguments arguments{.pages = pages_arguments(op.keys),
                                     .spans = spans_arguments(op.spans, op.q.rows),
                                     .heads = narrow(op.head_weights.cols),
                                     .dim = narrow(op.keys.entry),
                                     .top_k = narrow(op.out.cols),
                                     .skipped_rows = narrow(first),
                                     .q_stride = narrow(op.q.stride),
                                     .weights_stride = narrow(op.head_weights.stride),
                                     .unused = 0};
    const auto part = [&](const Tensor& tensor) { return binding(tensor.row_range(first, rows)); };
    Launch& scoring = encoder.launch(
        "cb_index_scores", {Grid::cells(rows, capacity).groups, cb_row_threads}, arguments,
        {part(op.q), part(op.head_weights), binding(op.keys.table), binding(op.spans.starts),
         binding(scores)});
    scoring.indirect = op.keys.storage;
    scoring.work = static_cast<double>(rows) * capacity * op.q.cols;
    scoring.may_do_far_less = op.spans.count() > 1 || may_see_few(op.keys, op.q.rows + op.out.cols);
    Launch& choosing = encoder.launch("cb_index_choose", {rows, cb_row_threads}, arguments,
                                      {binding(scores), binding(op.spans.starts), part(op.out)});
    choosing.work = kChoosingPasses * kByteWork * 4 * rows * capacity;
    choosing.may_do_far_less = true;
  }
}

}  // namespace colibri::gpu
