// The launches of metal/draw.metal.
#include "gpu/encoder.h"

namespace colibri::gpu {

void encode(const Draw& op, Encoder& encoder) {
  const Index blocks = ceil_div(op.logits.cols, Draw::kBlock);
  const CbDrawArguments arguments{narrow(op.logits.cols), narrow(blocks), narrow(op.logits.stride)};
  const Grid each_block{op.logits.rows * blocks, cb_row_threads};
  const Binding summaries =
      binding(encoder.scratch(Encoder::Role::kGeneral, each_block.groups, sizeof(CbDrawBlock) / 4));
  encoder.launch("cb_draw_in_blocks", each_block, arguments,
                 {binding(op.logits), binding(op.requests), summaries});
  encoder.launch("cb_draw_ranks", each_block, arguments,
                 {binding(op.logits), binding(op.requests), summaries, binding(op.out)});
  encoder.launch("cb_draw_sums", {op.logits.rows, cb_row_threads}, arguments,
                 {summaries, binding(op.out)});
}

}  // namespace colibri::gpu
