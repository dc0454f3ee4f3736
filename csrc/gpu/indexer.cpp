// The launches of metal/indexer.metal.
#include <algorithm>

#include "core/errors.h"
#include "gpu/encoder.h"

namespace colibri::gpu {
namespace {

constexpr Index kMostScoreBytes = 128 << 20;
constexpr Index kMostPositions = 1 << 24;  // which a float counts exactly

}  // namespace

void encode(const IndexSelect& op, Encoder& encoder) {
  const Index capacity = op.keys.rows;
  require(op.keys.cols <= cb_index_max_dim && rows_are_aligned(op.keys), "index_select",
          "aligned keys of at most ", cb_index_max_dim, " on a GPU, got ", op.keys.cols);
  require(capacity <= kMostPositions, "index_select", "at most 2^24 positions on a GPU");
  const Index step = std::min(op.q.rows, kMostScoreBytes / (4 * capacity));
  const Tensor scores = encoder.scratch(Encoder::Role::kGeneral, step, capacity);
  for (Index first = 0; first < op.q.rows; first += step) {
    const Index rows = std::min(step, op.q.rows - first);
    const CbIndexArguments arguments{.heads = narrow(op.head_weights.cols),
                                     .dim = narrow(op.keys.cols),
                                     .capacity = narrow(capacity),
                                     .top_k = narrow(op.out.cols),
                                     .first_row = narrow(op.position.first_row + first),
                                     .q_stride = narrow(op.q.stride),
                                     .weights_stride = narrow(op.head_weights.stride)};
    const auto part = [&](const Tensor& tensor) { return binding(tensor.row_range(first, rows)); };
    encoder.launch("cb_index_scores", {Grid::cells(rows, capacity).groups, cb_row_threads},
                   arguments,
                   {part(op.q), part(op.head_weights), binding(op.keys), binding(op.position.start),
                    binding(scores)});
    encoder.launch("cb_index_choose", {rows, cb_row_threads}, arguments,
                   {binding(scores), binding(op.position.start), part(op.out)});
  }
}

}  // namespace colibri::gpu
